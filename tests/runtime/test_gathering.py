"""How long a source that has run dry lets rows gather."""

import pytest

from tailrace_operators.gathering import LONGEST_S, Gathering


def after(readings):
    gathering = Gathering()
    for now_s, rows in readings:
        gathering.note(now_s, rows)
    return gathering


def test_the_first_rows_do_not_wait():
    assert after([(1.0, 0)]).wait_s(1.0) == 0
    assert after([(1.0, 1)]).wait_s(1.0) == 0


def test_a_trickle_waits_no_longer_than_the_limit_and_not_after_a_quiet_spell():
    gathering = after((n / 10, 1) for n in range(11))
    assert gathering.wait_s(1.0) == pytest.approx(LONGEST_S)
    gathering.note(1.06, 0)
    assert gathering.wait_s(1.06) == 0


def test_neither_a_pause_nor_one_small_reading_slows_a_busy_source():
    assert after([(0.0, 100), (10.0, 100), (10.01, 100)]).wait_s(10.011) == 0
    gathering = after([*((n / 100, 1000) for n in range(100)), (1.0, 1)])
    assert gathering.wait_s(1.001) == 0

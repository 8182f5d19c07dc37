"""The two-phase commit of atomic sinks, step by step, against each real target."""

import random
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl
import pytest
from deltalake import write_deltalake

import tailrace as tr
from tailrace_core.errors import DataError, RestoreError, TailraceError
from tailrace_operators import spool, staged_rows
from tests.sinks.delta_reader import read_delta
from tests.sinks.driving import PAIR

A, B, C, D = (1, "a"), (2, "b"), (3, "c"), (4, "d")


@dataclass
class Target:
    make: Callable
    rows: Callable
    add_foreign_row: Callable
    drop: Callable

    def sink(self, schema=PAIR, name="t", **options):
        return self.make(name, **options), schema


@pytest.fixture(params=["postgres", "delta"])
def target(request, tmp_path):
    if request.param == "delta":
        return Target(
            lambda name, **options: tr.DeltaSink(tmp_path / name, **options),
            lambda name="t": read_delta(tmp_path / name),
            lambda: write_deltalake(
                tmp_path / "t", pl.DataFrame([D], PAIR, orient="row"), mode="append"
            ),
            lambda: shutil.rmtree(tmp_path / "t"),
        )
    db = request.getfixturevalue("db")
    return Target(
        partial(tr.PostgresSink, db.dsn),
        lambda name="t": db.rows(f"SELECT * FROM {name} ORDER BY 1, 2"),
        lambda: db.run("INSERT INTO t VALUES (4, 'd')"),
        lambda: db.run("DROP TABLE t"),
    )


on_one_target = pytest.mark.parametrize("target", ["postgres"], indirect=True)


@pytest.mark.parametrize("memory", [False, True])
def test_a_crash_anywhere_gives_each_row_once(target, drive, memory):
    job = drive(target.sink(), memory=memory)
    job.write([A]).barrier()
    job.write([B]).checkpoint()
    job.write([D]).barrier()
    assert target.rows() == []
    for _ in range(2):
        job.restart()
        assert target.rows() == [A, B]
    job.write([C]).commit()
    job.restart()
    assert target.rows() == [A, B, C]
    assert job.spooled() == []


def test_a_zombie_changes_nothing(target, drive):
    job = drive(target.sink(key="id"))
    first = job.write([A]).checkpoint()
    zombie = job.restart()
    job.write([A, B], [-1, 1]).commit()
    zombie.commit(first.checkpoint_id).result()
    assert target.rows() == [B]


def test_a_successor_takes_up_where_a_zombie_got_to(target, drive):
    job = drive(target.sink())
    job.write([A]).commit()
    job.write([B]).checkpoint(consistent=False)
    job.restart()
    second = job.write([C]).checkpoint()
    job.write([D]).checkpoint()
    zombie = job.operator
    kind = type(zombie.sinks[0][0])
    apply_together = kind.apply_together

    def after_the_zombie(commits):
        patch.undo()
        zombie.commit(second.checkpoint_id).result()
        assert target.rows() == [A, B, C]
        apply_together(commits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "apply_together", after_the_zombie)
        job.restart()
    assert target.rows() == [A, B, C, D]


@pytest.mark.parametrize("memory", [False, True])
def test_output_waits_for_a_consistent_barrier(target, drive, memory):
    job = drive(target.sink(key="id"), memory=memory)
    job.write([A]).barrier()
    job.write([A, B], [-1, 1]).commit(consistent=False)
    assert target.rows() == [A]
    for _ in range(2):
        job.restart()
        job.commit(consistent=False)
        assert job.operator.context.output_held_back
    assert target.rows() == [A]
    job.commit()
    assert not job.operator.context.output_held_back
    assert target.rows() == [B]
    assert job.spooled() == []


def test_another_run_takes_over_a_checkpoints_output(target, drive, tmp_path):
    old = drive(target.sink())
    old.write([A]).barrier()
    saved = old.write([B]).checkpoint(consistent=False)
    files = old.spooled()
    new = drive(target.sink(), restore=saved)
    assert (target.rows(), old.spooled()) == ([A], files)
    new.restart()
    new.write([C]).commit(consistent=False)
    shutil.rmtree(tmp_path / old.run_id)
    new.restart()
    new.commit()
    assert target.rows() == [A, B, C]


def test_a_replay_is_refused_unless_asked_for(target, drive):
    old = drive(target.sink(key="id"))
    saved = old.write([A]).commit()
    old.write([B]).commit()
    with pytest.raises(RestoreError, match="--allow-replay"):
        drive(target.sink(key="id"), restore=saved)
    new = drive(target.sink(key="id"), restore=saved, allow_replay=True)
    new.commit()
    new.restart()
    new.write([B, C]).commit()
    assert target.rows() == [A, B, C]


def test_a_replay_of_changes_is_refused_since_it_could_leave_stale_rows(target, drive):
    sink, schema = target.sink(key="id")
    tr.testing.Harness().source(schema, updating=True).sink_to(sink)
    old = drive((sink, schema))
    saved = old.write([A]).commit()
    latest = old.write([B]).commit()
    # A replay that added and removed B in one commit would write nothing.
    with pytest.raises(RestoreError, match=r"stale rows.*--fresh"):
        drive((sink, schema), restore=saved, allow_replay=True)
    drive((sink, schema), restore=latest, allow_replay=True).write([B], -1).commit()
    assert target.rows() == [A]


def test_a_savepoint_is_used_once(target, drive):
    saved = drive(target.sink()).write([A]).commit()
    drive(target.sink(), restore=saved).write([B]).commit()
    with pytest.raises(RestoreError, match="--allow-replay"):
        drive(target.sink(), restore=saved)


def test_modes(target, drive):
    drive(target.sink(key="id")).write([A, B]).commit()
    with pytest.raises(TailraceError, match="output of another run"):
        drive(target.sink(key="id"))
    drive(target.sink(key="id", mode="append")).write([(2, "new"), C]).commit()
    drive(target.sink(key="id", mode="overwrite"), check_only=True)
    assert target.rows() == [A, (2, "new"), C]
    drive(target.sink(key="id", mode="overwrite")).write([B]).commit()
    assert target.rows() == [B]


def test_rows_from_elsewhere_are_never_removed(target, drive):
    job = drive(target.sink(key="id"))
    target.add_foreign_row()
    job.write([A]).commit()
    for mode in ("error", "overwrite"):
        with pytest.raises(TailraceError, match="rows that Tailrace did not write"):
            drive(target.sink(key="id", mode=mode))
    assert target.rows() == [A, D]


def test_a_target_that_lost_commits_is_noticed(target, drive):
    job = drive(target.sink())
    job.write([A]).commit()
    job.checkpoint()
    target.drop()
    with pytest.raises(RestoreError, match="has lost output"):
        job.restart()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(2, "x"), (2, "y")], "two rows with the key id=2"),
        ([B, B], "two rows with the key id=2"),
        ([(None, "x")], "key is null"),
        ([B, (1, "again")], "id=1.*not unique in the stream"),
    ],
)
def test_a_bad_key_is_an_error(target, drive, rows, message):
    job = drive(target.sink(key="id"))
    job.write([A]).commit()
    with pytest.raises(DataError, match=message):
        job.write(rows).commit()
    assert target.rows() == [A]


def test_nanoseconds_are_not_dropped_in_silence(target, drive):
    frame = pl.DataFrame({"id": [1, 2], "at": pl.Series([1_000, 1_001]).cast(pl.Datetime("ns"))})
    with pytest.raises(DataError, match="id=2: its 'at' has nanoseconds"):
        drive(target.sink(frame.schema, key="id")).write(frame).checkpoint()


def test_changes_in_any_order_and_beyond_memory_are_netted(target, drive, monkeypatch):
    monkeypatch.setattr(spool, "BUFFER_BYTES", 4_000)
    monkeypatch.setattr(staged_rows, "NETTING_BYTES", 6_000)
    monkeypatch.setattr(staged_rows, "_MOST_WAYS", 5)
    monkeypatch.setattr("tailrace_connectors.delta.writing.HASH_JOIN_BYTES", 0)
    job = drive(target.sink({"id": pl.Int64, "part": pl.String, "v": pl.Int64}, key=["id", "part"]))
    chance, table = random.Random(5), {}
    for _ in range(3):
        changes = []
        for _ in range(2_000):
            key = (chance.choice([0, chance.randrange(300)]), chance.choice("ab"))
            if key in table:
                changes.append(((*key, table.pop(key)), -1))
            if chance.random() < 0.7:
                table[key] = chance.choice([None, *range(5)])
                changes.append(((*key, table[key]), 1))
        chance.shuffle(changes)
        for start in range(0, len(changes), 100):
            job.write(*map(list, zip(*changes[start : start + 100], strict=True)))
        job.commit()
        assert target.rows() == sorted((*key, value) for key, value in table.items())


def test_changes_that_cancel_commit_nothing(target, drive):
    job = drive(target.sink(key="id"))
    for rows in ([], [A]):
        job.write([B, B], [-1, 1]).commit()
        assert target.rows() == rows
        job.write([A], -1 if rows else 1).commit()
    assert target.rows() == []


def test_zero_may_change_its_sign(target, drive):
    job = drive(target.sink({"id": pl.Int64, "v": pl.Float64}, key="id"))
    job.write([(1, 0.0)]).commit()
    job.write([(1, 0.0), (1, -0.0)], [-1, 1]).commit()
    assert str(target.rows()) == "[(1, -0.0)]"


@on_one_target
def test_a_damaged_piece_is_refused(target, drive):
    job = drive(target.sink())
    job.write([A]).checkpoint()
    (piece,) = job.spooled()
    content = piece.read_bytes()
    piece.write_bytes(content[:-1] + b"?")
    with pytest.raises(RestoreError, match="damaged"):
        job.restart()
    piece.write_bytes(content)
    job.restart()
    assert target.rows() == [A]


@on_one_target
def test_a_changed_job_never_strands_output(target, drive):
    saved = drive(target.sink()).write([A]).checkpoint()
    with pytest.raises(RestoreError, match="no longer writes there"):
        drive(target.sink(name="u"), restore=saved)
    with pytest.raises(RestoreError, match="other columns"):
        drive(target.sink({"id": pl.Int64}), restore=saved)
    drive(target.sink(), target.sink(name="u"), restore=saved).write([B], port=1).commit()
    assert (target.rows(), target.rows("u")) == ([A], [B])


@on_one_target
def test_sources_wait_behind_a_slow_commit(target, drive, db, monkeypatch):
    monkeypatch.setattr("tailrace_operators.sink_operator.BACKLOG_BYTES", 100)
    job, applying = drive(target.sink()), threading.Event()
    apply_together = tr.PostgresSink.apply_together
    monkeypatch.setattr(
        tr.PostgresSink, "apply_together", lambda due: (applying.set(), apply_together(due))
    )
    with db.connect(autocommit=False) as blocker:
        blocker.execute("LOCK TABLE t")
        commits = [job.operator.commit(job.write([A]).checkpoint().checkpoint_id)]
        assert applying.wait(60)
        assert not job.operator.holds_sources()
        for _ in range(2):
            commits.append(job.operator.commit(job.write([B] * 50).checkpoint().checkpoint_id))
        assert job.operator.holds_sources()
        assert job.operator.accepts_input()
    commits[-1].result()
    assert not job.operator.holds_sources()
    assert db.value("SELECT count(DISTINCT xmin::text) FROM t") == 2
    assert target.rows() == [A] + [B] * 100

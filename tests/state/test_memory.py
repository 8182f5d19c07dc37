"""State stays inside its budget, and what is deleted or expired gives its space back."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

from tailrace_state.blobs import Blobs
from tailrace_state.database import Database
from tailrace_state.table import BYTES, OBJECT
from tests.state.cluster import BACKENDS, STEP, keys_of

BUDGET = 8 << 20
BATCH = 2000


def batches(count):
    return (np.arange(start, start + BATCH) for start in range(0, count, BATCH))


def write_bytes(state, ids, **ttl):
    table = state.table("bytes", {"value": BYTES}, **ttl)
    table.set_bytes("value", table.upsert(keys_of(ids))[0], Blobs.from_list([b"v" * 200] * BATCH))


def write_objects(state, ids):
    table = state.table("objects", {"value": OBJECT})
    for row in table.upsert(keys_of(ids[::4]))[0].tolist():
        table.objects("value")[row] = {"text": str(row) * 200}


def write_timers(state, ids):
    state.table("timers", {}, timed=True).upsert(keys_of(ids).at(ids * 7919 % 1000))


def write_chunk(state, ids):
    state.buffer("rows").append(pl.DataFrame({"id": ids}), ids.copy(), keys_of(ids))


def stored_bytes(cluster):
    return sum(file.size for file in cluster.checkpoint())


def checkpoint_until_below(cluster, size):
    cluster.maintain_until(lambda: stored_bytes(cluster) < size)


def test_all_kinds_of_state_share_one_budget_through_a_restore(cluster):
    def write_all(count):
        for ids in batches(count):
            for write in (write_bytes, write_objects, write_timers, write_chunk):
                write(cluster.states[0], ids)
                cluster.maintain()
        peak = tracemalloc.get_traced_memory()[1]
        cluster.checkpoint()
        return peak

    # Kernels are loaded, or compiled, outside the measurement.
    cluster.start("rocksdb", budget=1)
    write_all(2 * BATCH)
    cluster.start("rocksdb", budget=BUDGET)
    tracemalloc.start()
    try:
        assert write_all(120_000) < 1.5 * BUDGET
        assert cluster.backends[0].size_bytes(STEP) > 5 * BUDGET
        cluster.start("rocksdb", budget=BUDGET, machine="two")
        # The buffers of transfers are a fixed size, which is large beside this budget.
        tracemalloc.reset_peak()
        assert write_all(20_000) < 1.5 * BUDGET
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", BACKENDS)
def test_overwritten_and_deleted_rows_are_compacted_away(cluster, backend):
    state = cluster.start(backend)
    for ids in batches(100_000):
        write_bytes(state, ids % BATCH)
        write_timers(state, ids)
        timers = state.table("timers", {}, timed=True)
        timers.delete(timers.due(1000, BATCH))
        cluster.maintain()
    assert state.size_bytes() < 2 << 20


@pytest.mark.parametrize("backend", BACKENDS)
def test_expired_rows_free_memory_and_storage(cluster, backend):
    state = cluster.start(backend, budget=BUDGET)
    for ids in batches(40_000):
        write_bytes(state, ids, ttl_ms=1000)
        cluster.maintain()
    full = stored_bytes(cluster)
    cluster.now += 1000
    checkpoint_until_below(cluster, full / 20)
    cluster.maintain_until(lambda: state.size_bytes() < full / 20)


def test_rows_that_come_and_go_between_checkpoints_never_reach_rocksdb(cluster):
    state = cluster.start("rocksdb")
    write_bytes(state, np.arange(BATCH))
    table = state.table("passing", {})
    table.delete(table.upsert(keys_of(np.arange(50_000)))[0])
    cluster.checkpoint()
    assert state.store.entries == BATCH


def test_fired_rows_leave_rocksdb_without_a_tombstone_each(cluster):
    state = cluster.start("rocksdb")
    for ids in batches(40_000):
        write_timers(state, ids)
    full = stored_bytes(cluster)
    timers = state.table("timers", {}, timed=True)
    timers.delete(timers.due(99, 40_000))
    cluster.checkpoint()
    assert state.store.entries < 40_100
    timers.delete(timers.due(989, 40_000))
    checkpoint_until_below(cluster, full / 5)
    timers = cluster.start("rocksdb").table("timers", {}, timed=True)
    assert timers.times(timers.due(2**63 - 1, 1000)).tolist() == sorted([*range(990, 1000)] * 40)


def test_new_keys_stop_costing_lookups_soon_after_a_restore(cluster, monkeypatch):
    cluster.start("rocksdb").table("seen", {}).add(keys_of(np.arange(-20_000, 0)))
    cluster.checkpoint()
    table, asked, get = cluster.start("rocksdb").table("seen", {}), [], Database.get
    monkeypatch.setattr(Database, "get", lambda db, keys: asked.append(len(keys)) or get(db, keys))
    for ids in batches(100_000):
        assert table.add(keys_of(ids))[1].all()
        cluster.maintain()
    assert sum(asked) < 20_000
    assert not table.add(keys_of(np.arange(-20_000, 0)))[1].any()

"""Snapshots: what is uploaded, what is reused, and what happens when files or the job change."""

import shutil

import numpy as np
import polars as pl
import pytest

from tailrace_core.errors import DataError, OutageError, RestoreError, TailraceError
from tailrace_state.objects import register_classes
from tailrace_state.table import OBJECT
from tests.state.cluster import BACKENDS, TIGHT, keys_of

ROWS = 20_000
ALL = np.arange(ROWS)


def numbers(state, **more):
    return state.table("numbers", {"value": np.int64}, **more)


def put(cluster, ids, offset=0):
    keys = keys_of(ids)
    for state, own in cluster.route(keys):
        rows, _ = numbers(state).upsert(keys.take(own))
        numbers(state).column("value")[rows] = ids[own] + offset


def get(cluster, ids):
    keys, values = keys_of(ids), np.empty(len(ids), np.int64)
    for state, own in cluster.route(keys):
        rows = numbers(state).find(keys.take(own))
        values[own] = np.where(rows < 0, -1, numbers(state).column("value")[rows])
    return values.tolist()


def names(files):
    return {file.name for file in files}


@pytest.mark.parametrize("new", BACKENDS)
@pytest.mark.parametrize("old", BACKENDS)
@pytest.mark.parametrize("rows", [10, ROWS])
def test_any_snapshot_restores_anywhere(cluster, old, new, rows):
    cluster.start(old, parallelism=2)
    put(cluster, ALL[:rows])
    for parallelism in (3, 1):
        cluster.checkpoint()
        # The table is not declared in between, and must be carried along.
        cluster.start(new, parallelism, machine=str(parallelism))
    assert get(cluster, np.arange(rows + 1)) == [*range(rows), -1]


def test_incremental_checkpoints_upload_only_changes_even_after_a_restore(cluster):
    state = cluster.start("rocksdb")
    put(cluster, ALL)
    state.buffer("held").append(pl.DataFrame({"id": ALL}), ALL, keys_of(ALL))
    first, full = cluster.checkpoint(), cluster.uploaded
    immutable = names(file for file in first if file.name.endswith((".sst", ".pack")))
    assert len(immutable) == 2
    for machine in ("one", "two"):
        put(cluster, ALL[:200], offset=1)
        assert immutable < names(cluster.checkpoint())
        assert cluster.uploaded < full / 20
        cluster.start("rocksdb", machine=machine)


def test_nothing_is_shared_when_checkpoints_are_full_or_the_run_is_another(cluster):
    cluster.start("rocksdb", settings={"state.backend.incremental": False})
    put(cluster, ALL)
    first, second = cluster.checkpoint(), cluster.checkpoint()
    assert not names(first) & names(second)
    cluster.completed_id = 0
    cluster.start("rocksdb")
    assert not names(second) & names(cluster.checkpoint())


def test_files_of_an_aborted_checkpoint_are_never_relied_on(cluster):
    cluster.start("rocksdb")
    put(cluster, ALL)
    kept = names(cluster.checkpoint())
    put(cluster, ALL[:500], offset=7)
    (aborted,) = cluster.begin()
    for stray in names(aborted.result()[0].files) - kept:
        (cluster.data / stray).unlink()
    cluster.abort()
    cluster.checkpoint()
    cluster.start("rocksdb", machine="two")
    assert get(cluster, ALL[499:501]) == [506, 500]


def test_a_file_name_that_rocksdb_uses_again_is_uploaded_again(cluster):
    cluster.start("rocksdb")
    put(cluster, ALL)
    cluster.checkpoint()
    base, tables = (cluster.snapshots, cluster.completed_id), []
    for offset in (1, 2):
        cluster.snapshots, cluster.completed_id = base
        cluster.start("rocksdb")
        put(cluster, ALL[1000:1100], offset)
        new = [file for file in cluster.checkpoint() if file.name not in names(base[0][0].files)]
        tables += [file for file in new if file.name.endswith(".sst")]
    assert tables[0].local_name == tables[1].local_name
    assert tables[0].name != tables[1].name
    cluster.start("rocksdb", machine="two")
    assert get(cluster, ALL[1000:1001]) == [1002]


@pytest.mark.parametrize("backend", ["filesystem", "rocksdb"])
def test_a_failed_upload_loses_nothing(cluster, backend):
    cluster.start(backend)
    put(cluster, ALL)
    cluster.data.write_text("a file where the folder belongs")
    assert isinstance(cluster.begin()[0].exception(), TailraceError)
    cluster.abort()
    cluster.data.unlink()
    cluster.checkpoint()
    cluster.start(backend, machine="two")
    assert get(cluster, ALL) == ALL.tolist()


def test_a_failed_local_write_stops_the_job(cluster):
    cluster.start("rocksdb", budget=TIGHT)
    (work,) = cluster.folder.glob("one/*/work")
    shutil.rmtree(work)
    work.write_text("a file where the folder belongs")
    put(cluster, ALL)
    with pytest.raises(OutageError, match=r"Cannot keep working state.*localdir"):
        cluster.maintain()


@pytest.mark.parametrize("backend", ["filesystem", "rocksdb"])
@pytest.mark.parametrize("fault", ["is missing", "it has 3 bytes", "its checksum is wrong"])
def test_a_bad_file_is_named(cluster, backend, fault):
    cluster.start(backend)
    put(cluster, ALL)
    path = cluster.data / cluster.checkpoint()[0].name
    content = path.read_bytes()
    path.unlink()
    if fault != "is missing":
        path.write_bytes(content[:3] if "bytes" in fault else content[::-1])
    with pytest.raises(RestoreError, match=f"{path.name}.*{fault}"):
        cluster.start(backend, machine="two")


@pytest.mark.parametrize("backend", ["filesystem", "rocksdb"])
def test_a_restore_on_the_same_machine_downloads_nothing(cluster, backend):
    cluster.start(backend, parallelism=2)
    put(cluster, ALL)
    cluster.checkpoint()
    cluster.close_together()
    shutil.rmtree(cluster.data)
    cluster.start(backend, parallelism=3)
    assert get(cluster, ALL) == ALL.tolist()

    # What storage lost is uploaded again, and the disk keeps only what the checkpoint has.
    files = names(cluster.checkpoint())
    cluster.close_together()
    assert {path.name for path in cluster.data.iterdir()} == files
    assert {p.name for p in (cluster.folder / "one").rglob("*") if p.is_file()} == files


def test_a_damaged_local_copy_is_downloaded_instead(cluster):
    cluster.start("rocksdb")
    put(cluster, ALL)
    cluster.checkpoint()
    cluster.close()
    copies = list(cluster.folder.glob("one/*/copies/*"))
    assert copies
    for copy in copies:
        damaged = copy.read_bytes()[::-1]
        copy.unlink()
        copy.write_bytes(damaged)
    cluster.start("rocksdb")
    assert get(cluster, ALL) == ALL.tolist()


def test_a_changed_layout_is_refused(cluster):
    numbers(cluster.start("memory"))
    cluster.checkpoint()
    with pytest.raises(RestoreError, match=r"\(value: int64\).*\(value: float64\)"):
        cluster.start("memory").table("numbers", {"value": np.float64})


def test_a_newer_format_is_refused(cluster):
    cluster.start("memory")
    cluster.checkpoint()
    cluster.snapshots[0].layout = b'{"version": 99}'
    with pytest.raises(RestoreError, match="Upgrade Tailrace"):
        cluster.start("memory")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_ttl_can_be_added_changed_and_removed(cluster, backend):
    def live_after(wait_ms, **ttl):
        cluster.checkpoint()
        table = numbers(cluster.start(backend), **ttl)
        cluster.now += wait_ms
        return int((table.find(keys_of(ALL)) >= 0).sum())

    cluster.start(backend)
    put(cluster, ALL)
    cluster.now += 10_000
    assert live_after(99, ttl_ms=100) == ROWS
    assert live_after(100, ttl_ms=200) == ROWS
    assert live_after(10_000) == ROWS
    assert live_after(50, ttl_ms=100_000) == ROWS
    assert live_after(100, ttl_ms=100) == 0


def shipped_class(factor):
    class Account:
        def worth(self):
            return self.balance * factor

    register_classes([Account])
    return Account


@pytest.mark.parametrize("backend", BACKENDS)
def test_objects_are_frozen_at_the_barrier_and_take_the_new_code(cluster, backend):
    table = cluster.start(backend).table("accounts", {"account": OBJECT})
    (row,), _ = table.upsert(keys_of([1]))
    account = table.objects("account")[row] = shipped_class(1)()
    account.balance = 5
    futures = cluster.begin()
    account.balance = 6
    cluster.complete(futures)

    shipped_class(10)
    table = cluster.start(backend).table("accounts", {"account": OBJECT})
    assert table.objects("account")[table.find(keys_of([1]))[0]].worth() == 50


def test_an_unpicklable_value_is_explained(cluster):
    table = cluster.start("rocksdb").table("things", {"thing": OBJECT})
    table.objects("thing")[table.upsert(keys_of([1]))[0][0]] = lambda: None
    with pytest.raises(DataError, match="cannot be pickled"):
        cluster.begin()


def test_small_and_sparse_packs_are_merged(cluster):
    buffer = cluster.start("rocksdb").buffer("held")
    for number in range(80):
        buffer.append(pl.DataFrame({"n": [number]}), ALL[:1], keys_of([number]))
        assert len(cluster.checkpoint()) <= 34
    full = sum(file.size for file in cluster.files())
    for info in buffer.chunks()[1:]:
        buffer.remove(info.id)
    assert sum(file.size for file in cluster.checkpoint()) < full / 40
    buffer = cluster.start("rocksdb", machine="two").buffer("held")
    assert [buffer.read(info.id).frame.item() for info in buffer.chunks()] == [0]

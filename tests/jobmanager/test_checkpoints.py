"""When checkpoints are taken, what their failures do, and what is kept of them."""

import shlex
from types import SimpleNamespace

import pytest

from tailrace_core.errors import RestoreError
from tailrace_core.manifest import read_manifest
from tailrace_jobmanager.actions import Delete, Sweep, WriteManifest, WriteRecord
from tailrace_proto.client_pb2 import JobState
from tailrace_proto.worker_pb2 import Declined
from tailrace_taskmanager.probe import check_shared
from tests.jobmanager.model import fatal, outage
from tests.jobmanager.scripted import INTERVAL_MS, failing, ignoring, is_a, kinds

PREFIX = "execution.checkpointing."
MEMORY = {"state.backend": "memory", "state.backend.memory.max-size": "1kb"}


def decline(sim, job, **fields):
    sim.ignores = ignoring("trigger")
    sim.wait(INTERVAL_MS)
    checkpoint_id = sim.cluster.find(job).checkpoints[-1].id
    sim.report(sim.slots[-1], declined=Declined(checkpoint_id=checkpoint_id, **fields))
    sim.ignores = lambda slot, command: False
    sim.settle()


def test_interval_timeout_and_minimum_pause(sim):
    start_ms = sim.now_ms
    job = sim.run(config={PREFIX + "timeout": "25s", PREFIX + "min-pause": "3s"}, checkpoints=2)
    sim.ignores = ignoring("trigger")
    sim.wait(40_000)
    history = sim.cluster.find(job).checkpoints
    assert [(c.triggered_ms - start_ms) // 1000 for c in history] == [10, 20, 30, 58]
    assert "Subtask 0 did not finish it within 25 s" in history[2].failure
    assert kinds(sim.slots[0])[-1] == "abort"


def test_a_slot_can_ask_for_a_checkpoint_even_while_one_is_in_flight(sim):
    job = sim.run()
    for _ in range(3):
        sim.report(sim.slots[0], checkpoint_wanted=True)
    sim.wait(INTERVAL_MS - 1)
    assert sim.status(job).checkpoints_completed == 2


def test_outages_fail_checkpoints_but_not_the_job(sim):
    job = sim.run()
    sim.fails = lambda work: outage()
    sim.wait(100 * INTERVAL_MS)
    assert "its storage" in sim.status(job).waiting_for
    sim.fails = lambda work: None
    sim.wait(2 * INTERVAL_MS)
    status = sim.status(job)
    assert (status.state, status.restarts, status.waiting_for) == (JobState.RUNNING, 0, "")
    assert status.checkpoints_completed
    assert sim.storage.under("/c") == sim.referenced()


def test_only_failures_in_a_row_count_against_the_tolerable_number(sim):
    job = sim.run(config={PREFIX + "tolerable-failed-checkpoints": 1, "restart-strategy": "none"})
    decline(sim, job, failure=outage())
    sim.wait(INTERVAL_MS)
    decline(sim, job, failure=outage())
    assert sim.status(job).state == JobState.RUNNING
    decline(sim, job, failure=outage("disk full"))
    assert sim.status(job).state == JobState.FAILED
    assert "allows. The last: disk full" in sim.status(job).failure.message


def test_wrong_credentials_end_the_job(sim):
    job = sim.run()
    decline(sim, job, failure=fatal("access denied"))
    assert (sim.status(job).state, sim.status(job).failure) == (
        JobState.FAILED,
        fatal("access denied"),
    )


def test_a_failing_final_checkpoint_is_tried_again(sim):
    job = sim.run()
    sim.fails = failing(WriteManifest, outage())
    sim.end_input()
    sim.wait(1000)
    assert 2 < sim.status(job).checkpoints_failed < 10
    sim.fails = lambda work: None
    sim.wait(5000)
    assert sim.status(job).state == JobState.FINISHED


def test_an_unknown_outcome_holds_back_commit_abort_restart_and_deletion(sim):
    sim.run(config={"state.checkpoints.num-retained": 1}, checkpoints=1)
    sim.delays = is_a(WriteRecord)
    sim.wait(INTERVAL_MS)
    files = set(sim.storage.files)
    sim.perform(sim.work[0], outage(), happens=True)
    sim.report(sim.slots[0], failed=outage())
    sim.wait(100 * INTERVAL_MS)
    assert (kinds(sim.slots[-1])[-2:], set(sim.storage.files)) == (["trigger", "kill"], files)
    sim.delays = lambda work: False
    sim.settle()
    assert sim.slots[-1].deploy.restore.manifest.checkpoint_id == 2


def test_nothing_is_deleted_once_the_record_is_in_doubt_for_good(sim):
    config = {PREFIX + "externalized-checkpoint-retention": "DELETE_ON_CANCELLATION"}
    job = sim.run(config=config, checkpoints=2)
    sim.fails = failing(WriteRecord, outage())
    sim.wait(INTERVAL_MS)
    files = set(sim.storage.files)
    sim.cancel(job)
    sim.wait(INTERVAL_MS)
    assert (sim.status(job).state, set(sim.storage.files)) == (JobState.CANCELED, files)


def test_a_job_is_not_finished_until_that_is_recorded(sim):
    job = sim.run()
    sim.delays = lambda work: isinstance(work, WriteRecord) and work.record.finished
    sim.end_input()
    sim.wait(100 * INTERVAL_MS)
    assert sim.status(job).state == JobState.ENDING
    assert sim.storage.under("/c") == sim.referenced() != set()


def test_a_slow_sweep_delays_no_checkpoint_and_is_safe_when_it_runs_at_last(sim):
    sim.delays = is_a(Sweep)
    job = sim.run(checkpoints=20)
    assert (sim.status(job).checkpoints_completed, len(sim.work)) == (20, 1)
    sim.storage.write(f"{sim.slots[0].deploy.data_url}/3-late.sst", b"")
    sim.delays = lambda work: False
    sim.settle()
    assert sim.storage.under("/c") == sim.referenced()


def test_a_store_that_forbids_deletion_is_named_once(sim):
    sim.fails = failing(Sweep, fatal("no delete permission"))
    assert sim.notices(sim.run(checkpoints=5)).count("no delete permission") == 1


@pytest.mark.parametrize(
    ("retention", "kept"), [("RETAIN_ON_CANCELLATION", (2, 3, 4)), ("DELETE_ON_CANCELLATION", ())]
)
def test_cancel_retains_or_deletes(sim, retention, kept):
    config = {PREFIX + "externalized-checkpoint-retention": retention, PREFIX + "num-retained": 3}
    job = sim.run(config=config, checkpoints=4)
    sim.cancel(job)
    assert sim.cluster.find(job).retained == kept
    assert sim.storage.under("/c") == sim.referenced()
    assert bool(sim.status(job).last_checkpoint.path) == bool(kept)


def test_a_memory_job_stores_nothing_and_recovers_from_the_jobmanager(sim):
    sim.run(config=MEMORY, checkpoints=2)
    sim.report(sim.slots[0], failed=outage())
    sim.settle()
    assert sim.slots[1].deploy.restore.manifest.snapshots[0].keyed.files[0].content
    assert sim.storage.files == {}


def test_a_memory_job_resumes_after_a_cancel_but_never_from_a_stale_copy(sim):
    sim.cancel(sim.run(config=MEMORY, checkpoints=2))
    sim.run(config=MEMORY, checkpoints=1)
    assert sim.slots[1].deploy.restore.manifest.checkpoint_id == 2
    sim.restart_jobmanager()
    sim.join("a")
    job = sim.run(config=MEMORY)
    assert not sim.slots[2].deploy.HasField("restore")
    assert "Starting from the beginning" in sim.notices(job)


@pytest.mark.parametrize("noticed_by", ["the JobManager", "the slot"])
def test_at_the_cap_one_job_fails_and_its_command_goes_on(sim, noticed_by):
    other = sim.run("other", MEMORY)
    job = sim.run(config=MEMORY, script="my job.py")
    sim.slots[1].file_bytes = 600
    sim.wait(INTERVAL_MS)
    assert any("state.backend=rocksdb" in finding.cure for finding in sim.status(job).findings)
    if noticed_by == "the slot":
        decline(sim, job, oversize_bytes=2000)
    else:
        sim.slots[1].file_bytes = 2000
        sim.wait(INTERVAL_MS)

    assert [sim.status(j).state for j in (job, other)] == [JobState.FAILED, JobState.RUNNING]
    *command, path, script = shlex.split(sim.status(job).failure.message.splitlines()[-1])
    assert (command, script) == (
        ["tailrace", "run", "-D", "state.backend=rocksdb", "-s"],
        "my job.py",
    )
    sim.run(restore_from=path)
    assert len(sim.slots[-1].deploy.restore.manifest.snapshots[0].keyed.files[0].content) == 600


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "does not match its checksum"),
        (lambda content: b"", "damaged, or was not written by Tailrace"),
        (lambda content: content.replace(b"manifest 1", b"manifest 2"), "format version 2"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused_and_nothing_is_deleted(sim, damage, cause):
    job = sim.run(checkpoints=2)
    sim.cancel(job)
    url = f"{sim.status(job).last_checkpoint.path}/_metadata"
    assert read_manifest(sim.storage, url)[0].checkpoint_id == 2
    sim.storage.write(url, damage(sim.storage.read(url)))
    files = dict(sim.storage.files)
    with pytest.raises(RestoreError, match=f"{cause}.*-s /c/job/r1/chk-1"):
        sim.submit()
    assert sim.storage.files == files


def test_the_probe_of_a_slot_that_was_killed_is_swept(sim):
    sim.run()
    killed = SimpleNamespace(exists=bool, write=sim.storage.write, delete=lambda urls: None)
    check_shared(killed, "/c/job/_job.json", sim.slots[0].deploy.data_url)
    assert any("probe" in url for url in sim.storage.files)
    sim.wait(INTERVAL_MS)
    assert sim.storage.under("/c") == sim.referenced()


def test_a_probe_that_could_not_be_deleted_goes_when_the_job_ends(sim):
    sim.fails = failing(Delete, outage())
    job = sim.submit()
    sim.storage.write(sim.cluster.jobs[job].plan.folder.probe_url, b"")
    sim.wait(INTERVAL_MS)
    assert sim.storage.under("/c") > sim.referenced()
    sim.fails = lambda work: None
    sim.cancel(job)
    assert sim.storage.under("/c") == sim.referenced()


def test_a_run_that_is_resumed_on_the_memory_backend_loses_the_probe_of_its_first_start(sim):
    folder = sim.cluster.jobs[sim.run(checkpoints=1)].plan.folder
    sim.storage.write(folder.probe_url, b"")  # As if its JobManager died before deleting it.
    sim.restart_jobmanager()
    sim.join("a")
    sim.run(config=MEMORY)
    assert sim.slots[-1].deploy.run_id == folder.run_id
    assert folder.probe_url not in sim.storage.files

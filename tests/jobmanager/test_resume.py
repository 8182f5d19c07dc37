"""What a job starts from when its name has been run before, or a savepoint is given."""

import pytest

from tailrace_core.errors import RestoreError
from tailrace_jobmanager.actions import WriteRecord
from tailrace_proto.client_pb2 import JobState
from tailrace_proto.job_pb2 import StepInfo
from tests.jobmanager.model import fatal, steps
from tests.jobmanager.scripted import INTERVAL_MS, ignoring, is_a, kinds


def started_from(sim):
    deploy = sim.slots[-1].deploy
    manifest = deploy.restore.manifest
    return (manifest.run_id, manifest.checkpoint_id) if deploy.HasField("restore") else None


def crash(sim):
    sim.restart_jobmanager()
    sim.join("a")


@pytest.fixture
def savepoint(sim):
    """Checkpoint 3 of the run r1, at which it was stopped."""
    return sim.savepoint(sim.run(checkpoints=2), stop=True).path


@pytest.mark.parametrize("end", ["crash", "cancel", "failure"])
def test_a_job_that_did_not_finish_resumes_and_says_so(sim, end):
    job = sim.run(checkpoints=2)
    if end == "crash":
        crash(sim)
    elif end == "cancel":
        sim.cancel(job)
    else:
        sim.report(sim.slots[0], failed=fatal())
        sim.settle()
    job = sim.run(config={"parallelism.default": 2})
    assert (started_from(sim), sim.slots[-1].deploy.run_id) == (("r1", 2), "r1")
    assert sim.notices(job) == "Resuming 'job' from checkpoint 2."
    assert sim.slots[-1].deploy.restore.manifest.output_committed == (end != "crash")


def test_a_stopped_job_resumes_from_where_it_stopped_even_without_its_savepoint(sim, savepoint):
    sim.storage.delete_tree(savepoint)
    sim.run()
    assert started_from(sim) == ("r1", 3)


def test_a_finished_job_starts_anew_even_if_its_clean_up_died(sim):
    sim.run(checkpoints=1)
    sim.delays = lambda work: sim.stores["job"].record.finished
    sim.end_input()
    sim.settle()
    assert sim.storage.under("/c/job/r1")
    crash(sim)
    sim.delays = lambda work: False
    sim.run()
    assert (started_from(sim), sim.storage.under("/c")) == (None, set())


def test_a_job_with_no_checkpoint_may_be_changed_freely(sim):
    sim.cancel(sim.run())
    job = sim.run(step_list=steps(source="other.csv", signature="sum"))
    assert (sim.status(job).state, sim.notices(job)) == (JobState.RUNNING, "")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (steps(source="other.csv"), "pointed at in.csv and now points at other.csv"),
        (steps(sink="elsewhere/"), "pointed at out/"),
        (steps(signature="sum by k"), "has state for count by k, and now keeps sum by k"),
        (steps()[::2], "'agg' has state but is no longer in the job"),
    ],
)
def test_a_changed_job_is_refused_until_it_is_fresh(sim, changed, cause):
    sim.cancel(sim.run(checkpoints=2))
    with pytest.raises(RestoreError, match=f"{cause}.*--fresh.* -s /c/job/r1/chk-2"):
        sim.submit(step_list=changed)
    sim.run(step_list=changed, fresh=True)
    assert (started_from(sim), sim.storage.under("/c")) == (None, set())


def test_with_a_savepoint_locations_may_change_but_state_is_dropped_only_on_request(sim, savepoint):
    changed = [
        *steps(sink="new/", signature="sum"),
        StepInfo(id="x", name="x", state_signature="s"),
    ]
    with pytest.raises(RestoreError, match="Use -n"):
        sim.submit(step_list=changed, restore_from=savepoint)
    job = sim.run(step_list=changed, restore_from=savepoint, drop_unclaimed_state=True)
    assert not sim.slots[-1].deploy.restore.manifest.snapshots
    assert "That state is dropped. Step 'x' is new" in sim.notices(job)
    crash(sim)
    sim.run(step_list=changed)
    assert started_from(sim) == ("r1", 3)


def test_swapped_sources_are_refused(sim):
    def sources(*locations):
        return [
            StepInfo(id=f"source-{n}", kind=StepInfo.SOURCE, location=location)
            for n, location in enumerate(locations)
        ]

    path = sim.savepoint(sim.run(step_list=sources("x", "y")), stop=True).path
    with pytest.raises(RestoreError, match=r"\.name\('source-0'\)"):
        sim.submit(step_list=sources("y", "x"), restore_from=path)


def test_key_groups_come_from_the_checkpoint(sim):
    sim.cancel(sim.run(config={"pipeline.max-parallelism": 4}, checkpoints=1))
    with pytest.raises(RestoreError, match="has 4 key groups"):
        sim.submit(config={"parallelism.default": 5})
    job = sim.run(config={"pipeline.max-parallelism": 64})
    assert sim.slots[-1].deploy.key_groups == 4
    assert "has no effect" in sim.notices(job)


def test_a_repeated_savepoint_resumes_from_its_descendants(sim, savepoint):
    saved = {url: sim.storage.read(url) for url in sim.storage.under(savepoint)}
    sim.run(restore_from=savepoint, checkpoints=2)
    run_id = sim.slots[-1].deploy.run_id
    assert not sim.storage.under("/c/job/r1")
    crash(sim)
    sim.cancel(sim.run(restore_from=savepoint))
    assert started_from(sim) == (run_id, 5)

    sim.run(restore_from=savepoint, fresh=True, allow_replay=True)
    assert (started_from(sim), sim.slots[-1].deploy.allow_replay) == (("r1", 3), True)
    sim.end_input()
    sim.settle()
    assert sim.storage.files == saved


def test_a_repeated_savepoint_need_not_exist_any_more(sim, savepoint):
    sim.cancel(sim.run(restore_from=savepoint, checkpoints=1))
    sim.storage.delete_tree(savepoint)
    sim.run(restore_from=savepoint)
    assert started_from(sim)[1] == 4


def test_a_repeated_savepoint_with_a_new_sink_means_the_savepoint(sim, savepoint):
    sim.cancel(sim.run(restore_from=savepoint, checkpoints=1))
    sim.run(restore_from=savepoint, step_list=steps(sink="new/"))
    assert started_from(sim) == ("r1", 3)


@pytest.mark.parametrize("option", ["restore_from", "fresh"])
def test_a_start_that_a_sink_refuses_leaves_the_old_run_resumable(sim, option):
    job = sim.run()
    path = sim.savepoint(job).path
    sim.wait(2 * INTERVAL_MS)
    sim.cancel(job)
    before = dict(sim.storage.files), sim.stores["job"].record
    sim.ignores = ignoring("deploy")
    job = sim.run(**{option: {"restore_from": path, "fresh": True}[option]})
    sim.report(sim.slots[-1], failed=fatal("pass --allow-replay"))
    sim.settle()
    assert sim.status(job).state == JobState.FAILED
    assert (sim.storage.files, sim.stores["job"].record) == before


def test_a_run_from_a_savepoint_starts_only_once_it_holds_the_record(sim, savepoint):
    sim.delays = is_a(WriteRecord)
    sim.run(restore_from=savepoint)
    assert kinds(sim.slots[-1]) == ["deploy"]
    assert sim.storage.under("/c/job/r1")


@pytest.mark.parametrize("from_savepoint", [False, True])
def test_no_sink_may_overwrite_while_the_old_run_can_be_resumed(sim, savepoint, from_savepoint):
    sim.delays = is_a(WriteRecord)
    job = sim.run(step_list=steps(sink="new/"), fresh=True, restore_from=savepoint * from_savepoint)
    assert [slot.deploy.check_only for slot in sim.slots[1:]] == [True]
    sim.delays = lambda work: False
    sim.settle()
    assert [slot.deploy.check_only for slot in sim.slots[1:]] == [True, False]
    assert (sim.status(job).state, sim.status(job).restarts) == (JobState.RUNNING, 0)


def test_a_job_never_deletes_its_own_old_run_that_it_was_started_from(sim):
    sim.cancel(sim.run(checkpoints=2))
    old = dict(sim.storage.files)
    sim.cancel(sim.run(restore_from="/c/job/r1/chk-1", checkpoints=5))
    sim.run(checkpoints=5)
    sim.end_input()
    sim.settle()
    assert sim.storage.files == old


def test_a_checkpoint_is_kept_while_another_job_has_nothing_else(sim):
    sim.run(checkpoints=2)
    borrower = sim.run("borrower", {"parallelism.default": 2}, restore_from="/c/job/r1/chk-2")
    needed = sim.referenced() - {"/c/job/r1/chk-1/_metadata"}
    sim.wait(10 * INTERVAL_MS)
    assert needed <= sim.storage.files.keys()
    sim.join("b")
    sim.wait(INTERVAL_MS)
    assert sim.status(borrower).checkpoints_completed
    assert sim.storage.under("/c/job") == sim.referenced()


def test_a_check_changes_nothing_and_may_run_beside_the_job(sim):
    live = sim.run(checkpoints=2)
    before = dict(sim.storage.files), sim.stores["job"].record
    for options in ({}, {"fresh": True}):
        check = sim.run(check_only=True, **options)
        assert sim.status(check).state == JobState.FINISHED
        assert kinds(sim.slots[-1]) == ["deploy", "kill"]
    assert (sim.storage.files, sim.stores["job"].record) == before
    assert sim.status("job").id == live


def test_a_transient_job_neither_resumes_nor_leaves_anything(sim):
    sim.cancel(sim.run(checkpoints=1))
    before = dict(sim.storage.files), sim.stores["job"].record
    sim.cancel(sim.run(transient=True, checkpoints=3))
    assert started_from(sim) is None
    assert (sim.storage.files, sim.stores["job"].record) == before


def test_a_resumed_run_relies_on_no_probe_that_a_former_leader_could_delete(sim):
    sim.cancel(sim.run(checkpoints=1))
    sim.run()
    first, resumed = (slot.deploy.probe_url for slot in sim.slots)
    assert first.endswith("/_probe") and resumed == "/c/job/_job.json"


def test_a_start_from_a_checkpoint_commits_nothing_while_the_old_run_could_resume(sim):
    sim.cancel(sim.run(checkpoints=2))
    sim.run(restore_from="/c/job/r1/chk-1")
    assert [slot.deploy.check_only for slot in sim.slots] == [False, True, False]

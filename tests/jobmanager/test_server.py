"""The real server over gRPC, on real storage, with scripted TaskManagers."""

import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tailrace_core.config import Config
from tailrace_core.manifest import read_manifest, stored_files
from tailrace_core.storage import Storage, join_url
from tailrace_proto.client_pb2 import (
    ClusterRequest,
    JobRef,
    JobState,
    ListRequest,
    RescaleRequest,
    SavepointRequest,
)
from tailrace_proto.job_pb2 import Versions
from tests.jobmanager.live import TOKEN, Client, LiveJobManager
from tests.jobmanager.model import submission
from tests.support.cluster import wait_until

OFTEN = {"execution.checkpointing.interval": "20ms"}
SERVE = """
import asyncio, sys
from tailrace_core.config import Config
from tailrace_jobmanager.server import JobManager

async def serve():
    config = Config({"jobmanager.rpc.port": 0, "jobmanager.dir": sys.argv[1]})
    server = JobManager(config, sys.argv[2])
    print(await server.start(), flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(serve())
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start_one(config=None):
        started.append(LiveJobManager({"jobmanager.dir": tmp_path / "own", **(config or {})}))
        return started[-1]

    yield start_one
    for jobmanager in started:
        jobmanager.close()


@pytest.fixture
def jm(start):
    return start()


def run(jm, request, checkpoints=0):
    job = jm.call("Submit", request).id
    return jm.watch_until(
        job, lambda s: s.state == JobState.RUNNING and s.checkpoints_completed >= checkpoints
    )


def refusal(jm, method, request, code=grpc.StatusCode.FAILED_PRECONDITION):
    with pytest.raises(grpc.RpcError) as raised:
        jm.call(method, request)
    assert raised.value.code() == code
    return raised.value.details()


def test_a_job_waits_for_slots_runs_finishes_and_leaves_nothing(jm, tmp_path):
    waiting = jm.call("Submit", submission(config={"parallelism.default": 2}))
    assert (waiting.state, waiting.waiting_for) == (
        JobState.WAITING,
        "2 slots: no TaskManager has registered",
    )
    worker = jm.worker("a")
    jm.watch_until("job", lambda s: s.state == JobState.RUNNING)
    assert jm.call("Cluster", ClusterRequest()).taskmanagers[0].free_slots == 0
    worker.end_input()

    last = list(jm.call("Watch", JobRef(job="job")))[-1]

    assert (last.state, last.metrics[0].rows_out) == (JobState.FINISHED, 20)
    assert list((tmp_path / "own/checkpoints").iterdir()) == []
    assert wait_until(lambda: worker.released) == [last.id]
    assert not jm.call("List", ListRequest()).jobs
    assert [job.id for job in jm.call("List", ListRequest(include_ended=True)).jobs] == [last.id]


def test_every_store_keeps_just_what_is_retained_and_resumes_elsewhere(start, store, tmp_path):
    config = {**OFTEN, **store.config, "state.checkpoints.dir": store.url}
    storage, first = Storage(Config(store.config)), start()
    first.worker("a")
    run(first, submission(config=config), checkpoints=5)
    savepoint = first.call("Savepoint", SavepointRequest(job="job")).path
    canceled = first.call("Cancel", JobRef(job="job"))
    first.close()

    second = start({"jobmanager.dir": tmp_path / "another working directory"})
    job_url = join_url(store.url, "job")
    stored = {entry.url for entry in storage.list(job_url, recursive=True)}
    manifests = {url for url in stored if url.endswith("/_metadata")}
    referenced = {join_url(job_url, "_job.json"), *manifests}
    for url in manifests:
        manifest, data_url = read_manifest(storage, url)
        referenced |= {join_url(data_url, file.name) for file in stored_files(manifest)}
    assert len(manifests) == 2
    assert stored == referenced
    assert read_manifest(storage, savepoint)[0].output_committed

    worker = second.worker("b")
    resumed = run(second, submission(config=config))
    assert worker.slots[0].deploy.restore.manifest.checkpoint_id == canceled.last_checkpoint.id
    assert resumed.notices[0].text.startswith("Resuming 'job' from checkpoint")
    worker.end_input()
    second.watch_until("job", lambda s: s.state == JobState.FINISHED)
    assert storage.list(job_url, recursive=True) == []


def test_a_name_is_held_across_processes_until_its_jobmanager_is_killed(jm, tmp_path):
    command = [sys.executable, "-c", SERVE, str(tmp_path / "own"), TOKEN]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        other = Client(f"127.0.0.1:{int(process.stdout.readline())}")
        old_worker = other.worker("a")
        seen = run(other, submission(config=OFTEN), checkpoints=3)
        assert "on this cluster" in refusal(other, "Submit", submission())
        assert "in another process" in refusal(jm, "Submit", submission())
        process.kill()
    other.close()

    worker = jm.worker("b")
    run(jm, submission(config=OFTEN), checkpoints=1)

    old, new = old_worker.slots[0], worker.slots[0]
    triggers = [
        [c.trigger.checkpoint_id for c in slot.commands if c.HasField("trigger")]
        for slot in (old, new)
    ]
    assert new.deploy.run_id == old.deploy.run_id
    assert new.deploy.restore.manifest.checkpoint_id >= seen.last_checkpoint.id
    assert new.id.attempt > old.id.attempt
    assert min(triggers[1]) > max(triggers[0])


def test_a_job_moves_off_a_taskmanager_whose_stream_breaks(jm):
    lost = jm.worker("a")
    run(jm, submission(config=OFTEN), checkpoints=1)
    spare = jm.worker("b")
    lost.disconnect()

    status = jm.watch_until("job", lambda s: s.restarts == 1 and s.state == JobState.RUNNING)

    assert "TaskManager a (process 1 on test) was lost" in status.failure.message
    assert spare.slots[0].deploy.restore.manifest.checkpoint_id >= 1
    assert spare.slots[0].deploy.probe_url


def test_a_silent_taskmanager_is_dropped(start):
    jm = start({"heartbeat.timeout": "500ms"})
    worker = jm.worker("a")
    wait_until(lambda: worker.heartbeats)
    worker.silent = True
    wait_until(worker.ended.is_set)
    assert not jm.call("Cluster", ClusterRequest()).taskmanagers


def test_a_taskmanager_that_registers_again_replaces_its_old_stream(jm):
    old = jm.worker("a", slots=1)
    jm.worker("a", slots=3)
    wait_until(old.ended.is_set)
    assert [tm.slots for tm in jm.call("Cluster", ClusterRequest()).taskmanagers] == [3]


def test_stop_move_the_savepoint_start_from_it_and_rescale(jm, tmp_path):
    worker = jm.worker("a", slots=3)
    run(jm, submission(config=OFTEN), checkpoints=2)
    path = jm.call("Stop", SavepointRequest(job="job")).path
    assert Path(path).parent == tmp_path / "own/savepoints"
    assert jm.call("Get", JobRef(job="job")).state == JobState.STOPPED
    assert "has ended as STOPPED" in refusal(jm, "Savepoint", SavepointRequest(job="job"))
    moved = shutil.move(path, tmp_path / "moved [1] #?")

    run(jm, submission(restore_from=str(moved)))
    restore = worker.slots[-1].deploy.restore
    assert {file.name for file in stored_files(restore.manifest)} == {
        file.name for file in Path(restore.data_url).iterdir()
    }
    assert "3 of the cluster's 3" in refusal(
        jm, "Rescale", RescaleRequest(job="job", parallelism=4)
    )
    rescaled = jm.call("Rescale", RescaleRequest(job="job", parallelism=3))
    assert (rescaled.state, len(rescaled.slots), rescaled.restarts) == (JobState.RUNNING, 3, 0)


def test_a_bad_savepoint_directory_does_not_disturb_the_job(jm, tmp_path):
    worker = jm.worker("a")
    run(jm, submission())
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file/below", worker.slots[0].deploy.data_url):
        request = SavepointRequest(job="job", directory=str(directory), drain=True)
        assert str(directory) in refusal(jm, "Stop", request)
    assert [c.WhichOneof("command") for c in worker.slots[0].commands] == ["deploy", "start"]


def test_stopping_the_jobmanager_keeps_checkpoints_whatever_cancel_would_do(start):
    key = "execution.checkpointing.externalized-checkpoint-retention"
    config = {**OFTEN, key: "DELETE_ON_CANCELLATION"}
    first = start()
    first.worker("a")
    run(first, submission(config=config), checkpoints=1)
    first.close()
    assert start().call("Submit", submission(config=config)).last_checkpoint.path


def test_refusals_name_the_cause(jm, tmp_path):
    jm.worker("a")
    (tmp_path / "file").touch()
    cases = {
        "Python 3.9": submission(versions=Versions(python="3.9")),
        "128 key groups": submission(config={"parallelism.default": 129}),
        "Did you mean state.backend?": submission(config={"state.bakend": "memory"}),
        "no checkpoint or savepoint at": submission(restore_from=str(tmp_path)),
        "cannot write": submission(config={"state.checkpoints.dir": tmp_path / "file"}),
    }
    for cause, request in cases.items():
        assert cause in refusal(jm, "Submit", request)
    assert "tailrace list" in refusal(jm, "Get", JobRef(job="é" * 9999), grpc.StatusCode.NOT_FOUND)
    assert list((tmp_path / "own/checkpoints").iterdir()) == []
    with pytest.raises(grpc.RpcError) as raised:
        jm.stub.List(ListRequest())
    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("name", ["../escape", "a/b", "..", "", "é" * 300])
def test_any_name_stays_inside_the_checkpoint_directory(jm, tmp_path, name):
    worker = jm.worker("a")
    run(jm, submission(name))
    assert (
        Path(worker.slots[0].deploy.data_url).resolve().parents[2] == tmp_path / "own/checkpoints"
    )


def test_a_damaged_record_is_refused_not_ignored(jm, tmp_path):
    record = tmp_path / "own/checkpoints/job/_job.json"
    record.parent.mkdir(parents=True)
    record.write_text('{"run_id": ')
    assert f"{record}, which names" in refusal(jm, "Submit", submission())

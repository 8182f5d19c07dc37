"""JobManagers are killed, frozen and stopped under a running job. Its output must stay exact."""

import pytest

from tests.support import workload
from tests.support.cluster import wait_until
from tests.support.configured_cluster import ConfiguredCluster, frozen


def everything_stored(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "ha_config", [pytest.param("zookeeper", marks=pytest.mark.soak), "kubernetes"], indirect=True
)
def test_leaders_are_killed_frozen_and_stopped(ha_config, tmp_path):
    with ConfiguredCluster(tmp_path, ha_config) as cluster:
        workload.set_up(cluster, rows_per_s=500)
        for _ in range(2):
            cluster.start_jobmanager()
        cluster.start_taskmanagers()
        run = cluster.start("run", "--fresh", "job.py")
        job = cluster.wait_for_checkpoints("shop")["id"]

        cluster.leader().kill()
        run.wait_for_output("Resuming 'shop' from checkpoint")
        assert cluster.wait_for_checkpoints("shop")["id"] == job

        sleeper, standby = cluster.leader(), cluster.start_jobmanager()
        standby.wait_for_output("Standing by")
        with frozen(sleeper):
            standby.wait_for_output("is the leader")
            before = cluster.wait_for_checkpoints(job)
        sleeper.wait_for_output(f"(?s)no longer leads.*The leader is {standby.address}")
        after = cluster.wait_for_checkpoints(job, 2)
        assert after["restarts"] == before["restarts"]

        # A standby's address is enough, with no access to the store.
        asked = cluster.run("list", "-m", sleeper.address, env={"TAILRACE_CONFIG": ""})
        assert job in asked.stdout

        standby.terminate()
        assert standby.wait() == 0
        cluster.wait_for_checkpoints(job)
        assert cluster.leader() is sleeper

        workload.release(cluster)
        assert run.wait() == 0, run.output
        workload.check_output(cluster)
        assert not [file for file in (cluster.root / "ha").rglob("*") if file.is_file()]
        assert not any("Traceback" in each.output for each in cluster.jobmanagers)


def test_a_run_that_knows_one_address_follows_and_the_store_may_go_away(zookeeper, minio, tmp_path):
    config = zookeeper.ha_config("outage", 3) | minio.config
    secret = config["s3.secret-key"]
    config["s3.secret-key"] = "${env:S3_SECRET}"
    config["high-availability.storageDir"] = f"s3://{minio.new_bucket()}/ha"
    with ConfiguredCluster(tmp_path, config) as cluster:
        cluster.env["S3_SECRET"] = secret
        workload.set_up(cluster, rows_per_s=500)
        leader = cluster.start_jobmanager()
        leader.wait_for_output("is the leader")
        standby = cluster.start_jobmanager()
        cluster.start_taskmanagers()
        wait_until(lambda: cluster.connection.cluster().standbys)
        run = cluster.start("run", "-m", leader.address, "job.py", env={"TAILRACE_CONFIG": ""})
        run.wait_for_output("started")
        cluster.wait_for_checkpoints("shop")
        leader.kill()
        run.wait_for_output("taken over")
        cluster.wait_for_checkpoints("shop")
        with zookeeper.stopped():
            standby.wait_for_output("no longer leads")
        workload.release(cluster)
        assert run.wait() == 0, run.output
        workload.check_output(cluster)


@pytest.fixture
def lone(tmp_path):
    with ConfiguredCluster(tmp_path, {}) as cluster:
        workload.set_up(cluster, rows_per_s=500)
        cluster.start_jobmanager()
        cluster.start_taskmanagers(slots=3)
        yield cluster


def restart(cluster, end):
    last = cluster.jobmanagers[-1]
    getattr(last, end)()
    last.wait()
    return cluster.start_jobmanager(port=last.port)


def test_a_lone_jobmanager_resumes_its_jobs_from_its_own_folder(lone):
    run = lone.start("run", "--fresh", "-Ds3.secret-key=hunter2", "job.py")
    job = lone.wait_for_checkpoints("shop")["id"]
    lone.run("rescale", job, "-p", 3)
    assert "jobmanager.dir" in lone.run("jobmanager", "-Djobmanager.rpc.port=0", status=1).stderr
    stored = everything_stored(lone.home / "jobs")
    assert stored and b"hunter2" not in stored and b"Milestones" not in stored

    for end in ("kill", "terminate"):
        restart(lone, end)
        assert lone.wait_for_checkpoints(job)["parallelism"] == 3
    workload.release(lone)
    assert run.wait() == 0, run.output
    workload.check_output(lone)
    restart(lone, "kill")
    assert lone.json("list", "-a") == []


def test_jobs_that_cannot_or_must_not_be_taken_over(lone):
    job = lone.submit("-Dstate.backend=memory", "job.py", "lost")
    lone.wait_for_checkpoints(job)
    restart(lone, "kill")
    assert "memory of a JobManager" in lone.wait_for(job, "FAILED")["failure"]["message"]

    job = lone.submit("job.py")
    lone.wait_for_checkpoints(job)
    lone.env["TAILRACE_TOKEN"] = "a-new-token"
    restart(lone, "kill")
    lone.wait_for(job, lambda status: "another cluster token" in status["waiting_for"])
    assert lone.json("cancel", job)["state"] == "CANCELED"

    lone.start_taskmanagers()
    job = lone.submit("job.py")
    assert "Resuming" in lone.status(job)["notices"][0]["text"]
    lone.run("cancel", job)
    restart(lone, "kill")
    assert lone.json("list", "-a") == []

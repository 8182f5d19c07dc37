"""The commands that submit, show and steer jobs on a cluster."""

import os
import signal

import duckdb

from tests.support.cluster import alive

from .jobs import committed


def test_a_detached_job_is_listed_shown_and_canceled(cluster):
    name = "[red]odd name"
    job = cluster.submit("-p", 2, "count.py", name)
    pids = cluster.slot_pids(job)
    cluster.wait_for_checkpoints(job)

    assert f"{job}  {name}  RUNNING" in cluster.run("list").stdout
    shown = cluster.run("status", name).stdout
    assert "unique" in shown and all(str(pid) in shown for pid in pids)
    assert cluster.json("status", job)["checkpoints_completed"] >= 1
    assert "COMPLETED" in cluster.run("checkpoints", job).stdout
    assert any(checkpoint["path"] for checkpoint in cluster.json("checkpoints", job))
    assert "already running" in cluster.run("run", "count.py", name, status=1).stderr

    assert "resume from checkpoint" in cluster.run("cancel", name).stdout
    assert not any(map(alive, pids))
    assert cluster.json("list") == []
    assert "CANCELED" in cluster.run("list", "-a").stdout
    assert "nobody" in cluster.run("status", "nobody", status=1).stderr


def test_savepoint_rescale_stop_inspect_and_restore(cluster):
    job = cluster.submit("-D", "state.checkpoints.dir=chk", "count.py", "moved")
    status = cluster.wait_for_checkpoints(job)
    assert status["last_checkpoint"]["path"].startswith(str(cluster.cwd / "chk"))
    early = cluster.json("savepoint", job, "saves")["path"]
    cluster.run("rescale", job, "-p", 2)
    assert "TaskManager" in cluster.run("rescale", job, "-p", 9, status=1).stderr
    cluster.wait_for_checkpoints(job)
    path = cluster.run("stop", job, "saves").stdout.removeprefix("Path: ").strip()
    path = os.path.relpath(path, cluster.cwd)
    so_far = committed(cluster, "moved")

    assert "unique" in cluster.run("state", "list", path).stdout
    assert cluster.run("state", "verify", path).stdout.startswith("OK")
    (table,) = cluster.json("state", "export", path, "exported")
    keys = duckdb.execute("select n from read_parquet(?) order by n", [table["url"]]).fetchall()
    assert [n for (n,) in keys] == so_far
    assert duckdb.read_parquet(table["url"]).columns == ["n", "_key_bytes", "_key_group"]

    total = max(so_far) + 200
    refusal = cluster.run("run", "-d", "-s", early, "count.py", "moved", total, status=1)
    assert "--allow-replay" in refusal.stderr
    cluster.run("run", "-s", path, "--check", "count.py", "moved", total)
    assert committed(cluster, "moved") == so_far
    cluster.run("run", "-s", path, "-p", 3, "count.py", "moved", total)
    assert committed(cluster, "moved") == list(range(total))

    damaged = max((cluster.cwd / path / "data").iterdir(), key=os.path.getsize)
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert damaged.name in cluster.run("state", "verify", path, status=1).stderr


def test_ctrl_c_leaves_a_clusters_job_running_and_says_so(cluster):
    client = cluster.start("run", "count.py", "stays")
    job = client.wait_for_output(r"id (\w+)")[1]
    os.killpg(client.pid, signal.SIGINT)
    assert client.wait() == 130
    assert "keeps running" in client.output
    assert f"tailrace cancel -m {cluster.address} {job}" in client.output
    cluster.wait_for_checkpoints(job)


def test_a_job_that_lacks_slots_says_so_and_its_cancel_fails_the_waiting_client(cluster):
    client = cluster.start("run", "-p", 4, "count.py", "wide")
    client.wait_for_output("Waiting for 4 slots")
    cluster.run("cancel", "wide")
    assert client.wait() == 1 and "was canceled" in client.output


def test_a_missing_or_wrong_token_is_refused(cluster, tmp_path):
    missing = cluster.run("list", status=1, env={"TAILRACE_HOME": str(tmp_path)})
    assert "no cluster token" in missing.stderr
    for command in (["list"], ["run", "count.py", "denied"], ["taskmanager"]):
        stderr = cluster.run(*command, status=1, env={"TAILRACE_TOKEN": "wrong"}).stderr
        assert "refused" in stderr and "TAILRACE_TOKEN" in stderr and "Traceback" not in stderr
    assert cluster.status("denied") is None

"""A job's state moves between backends, parallelisms, folders and versions of its code."""

import shutil

from tests.support import workload


def stop(cluster, job, *flags):
    cluster.wait_for_checkpoints(job, 2)
    return cluster.run("stop", job, *flags).stdout.removeprefix("Path: ").strip()


def test_state_follows_a_job_through_backends_rescales_and_edits(cluster):
    workload.set_up(cluster)
    savepoint = stop(cluster, cluster.submit("-Dstate.backend=memory", "job.py"))

    job = cluster.submit("-Dstate.backend=filesystem", "-s", savepoint, "job.py")
    for parallelism in (3, 1):
        cluster.wait_for_checkpoints(job)
        cluster.run("rescale", job, "-p", parallelism)
    moved = shutil.move(stop(cluster, job), cluster.cwd / "moved elsewhere")

    # A new stateless step, and a new method on the class that the state holds.
    edited = workload.JOB.replace("by_user = events.", 'by_user = events.drop("item").')
    edited = edited.replace("rows: int = 0", "rows: int = 0\n    def count(self): self.rows += 1")
    cluster.write("job.py", edited.replace("tally.rows += 1", "tally.count()"))
    savepoint = stop(cluster, cluster.submit("-s", moved, "-p", 4, "job.py"))

    workload.release(cluster)
    cluster.run("run", "-Dstate.backend=filesystem", "-s", savepoint, "job.py")
    workload.check_output(cluster)


def test_state_with_no_step_is_dropped_only_when_asked(cluster):
    workload.set_up(cluster)
    savepoint = stop(cluster, cluster.submit("job.py"))
    workload.release(cluster)
    cluster.write("job.py", workload.JOB.replace('"milestones":', "#"))
    assert "Use -n to drop" in cluster.run("run", "-s", savepoint, "job.py", status=1).stderr
    cluster.run("run", "-s", savepoint, "-n", "job.py")
    workload.check_output(cluster, names=["copy", "windows", "items"])


def test_a_drain_fires_the_open_windows(cluster):
    workload.set_up(cluster)
    stop(cluster, cluster.submit("job.py"), "--drain")
    workload.check_output(cluster, only_rows_copied=True)

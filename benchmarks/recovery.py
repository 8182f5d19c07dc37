"""How soon rows flow again after a failure, and what an idle cluster costs.

A time runs from the signal until every slot of the next attempt has handled a row behind the
shuffle. All settings are the defaults but the lease. Each job's output is checked against DuckDB.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.servers import running
from tests.support import workload
from tests.support.cluster import Shell, wait_until
from tests.support.configured_cluster import ConfiguredCluster, frozen
from tests.support.servers import Kubernetes, ZooKeeper

PARALLELISM = 2
JOB = f"""
import os, time
import polars as pl
import tailrace as tr

released, stamps = os.path.abspath("released"), os.path.abspath("stamps")

def trickle(frame):
    if not os.path.exists(released):
        time.sleep(frame.height / 200)
    return frame

class Milestones(tr.KeyedProcessFunction):
    def open(self, ctx):
        self.rows = ctx.value_state("rows", default=0)
        self.stamped = False

    def process(self, row, ctx):
        if not self.stamped:
            self.stamped = True
            os.mkdir(f"{{stamps}}/{{time.time()}}-{{os.getpid()}}")
        self.rows.update(self.rows.value() + 1)
        if self.rows.value() % 10 == 0:
            yield {{"user": row.user, "n": self.rows.value()}}

env = tr.StreamExecutionEnvironment(parallelism={PARALLELISM})
events = env.from_source(tr.FileSource("in")).map_batches(trickle)
events.select("id", "amount").sink_to(tr.FileSink("out/copy"))
milestones = events.key_by("user").process(Milestones(), {{"user": pl.String, "n": pl.Int64}})
milestones.sink_to(tr.FileSink("out/milestones"))
env.execute("shop")
"""


class Trial:
    def __init__(self, cluster):
        self.cluster = cluster
        self._stamps = cluster.cwd / "stamps"
        self._stamps.mkdir()
        workload.set_up(cluster)
        cluster.write("job.py", JOB)

    def start(self):
        self.seconds_after(lambda: self.cluster.submit("job.py"))

    def seconds_after(self, fail):
        began = time.time()
        fail()

        def flowing():
            times = [float(stamp.name.partition("-")[0]) for stamp in self._stamps.iterdir()]
            later = [moment - began for moment in times if moment > began]
            return len(later) >= PARALLELISM and max(later)

        return wait_until(flowing, "rows to flow")

    def settle(self):
        """Give the job a new checkpoint to restore."""
        self.cluster.run("savepoint", "shop")

    def finish(self):
        workload.release(self.cluster)
        self.cluster.wait_for("shop", "FINISHED")
        workload.check_output(self.cluster, names=("copy", "milestones"))


def resident_mb(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def local_cluster(folder, runs, figures):
    with Shell(folder) as shell:
        for _ in range(runs):
            began = time.monotonic()
            shell.run("cluster", "start", "-Djobmanager.rpc.port=0")
            figures["`tailrace cluster start`, s"].append(time.monotonic() - began)
            (pid,) = (each.pid for each in shell.processes() if "jobmanager" in each.cmdline())
            figures["Idle JobManager, MB resident"].append(resident_mb(pid))
            shell.run("cluster", "stop")


def taskmanagers(folder, runs, figures):
    with ConfiguredCluster(folder, {}) as cluster:
        trial = Trial(cluster)
        cluster.start_jobmanager()
        cluster.start_taskmanagers(PARALLELISM + 1, slots=1)
        trial.start()
        for name, how in (("kill -9", "kill"), ("SIGTERM", "terminate")):
            for _ in range(runs):
                trial.settle()
                end = getattr(cluster.taskmanager_of("shop"), how)
                figures[f"{name} of a TaskManager, s"].append(trial.seconds_after(end))
                cluster.start_taskmanagers(slots=1)
                wait_until_idle(cluster.taskmanagers[-1])
        trial.settle()
        with frozen(cluster.taskmanager_of("shop")):
            seconds = trial.seconds_after(lambda: None)
        figures["Frozen TaskManager (heartbeat timeout 10 s), s"].append(seconds)
        trial.finish()


def wait_until_idle(taskmanager):
    """A spare one has loaded its libraries."""
    (template,) = psutil.Process(taskmanager.pid).children()
    wait_until(lambda: template.cpu_percent(0.2) == 0, "a warm TaskManager")


def leaders(folder, kind, runs, lease_s, figures):
    with running(kind, folder / "store") as store:
        config = store.ha_config("recovery", lease_s)
        with ConfiguredCluster(folder, config) as cluster:
            trial, name = Trial(cluster), kind.__name__
            cluster.start_jobmanager().wait_for_output("is the leader")
            idle = resident_mb(cluster.leader().pid)
            figures[f"Idle JobManager on {name}, MB resident"].append(idle)
            cluster.start_taskmanagers()
            trial.start()
            for _ in range(runs):
                cluster.start_jobmanager().wait_for_output("Standing by")
                trial.settle()
                seconds = trial.seconds_after(cluster.leader().kill)
                figures[f"kill -9 of the leader on {name} (lease {lease_s} s), s"].append(seconds)
            cluster.start_jobmanager().wait_for_output("Standing by")
            trial.settle()
            with frozen(cluster.leader()):
                seconds = trial.seconds_after(lambda: None)
            figures[f"Frozen leader on {name} (lease {lease_s} s), s"].append(seconds)
            trial.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--lease", type=int, default=5, metavar="SECONDS")
    arguments = parser.parse_args()
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        local_cluster(folder / "local", arguments.runs, figures)
        taskmanagers(folder / "workers", arguments.runs, figures)
        for kind in (ZooKeeper, Kubernetes):
            leaders(folder / kind.name, kind, arguments.runs, arguments.lease, figures)
    print("| Measure | Median | Worst | Runs |\n| --- | --- | --- | --- |")
    for measure, values in figures.items():
        print(
            f"| {measure} | {statistics.median(values):.2f} | {max(values):.2f} | {len(values)} |"
        )


if __name__ == "__main__":
    main()

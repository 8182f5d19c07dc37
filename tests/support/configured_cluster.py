"""A cluster whose every process and command reads one config file, as in production.

With high availability in it, nothing is told an address: all must find the leader by themselves.
"""

import json
import re
from contextlib import contextmanager, suppress

import psutil

from tailrace.cli.output import plain
from tailrace.client.connection import Connection, NoSuchJob, Unreachable
from tailrace_core.config import Config
from tests.support.cluster import Cluster, Shell, wait_until


class ConfiguredCluster(Shell):
    submit = Cluster.submit

    def __init__(self, folder, config):
        super().__init__(folder)
        config = {"high-availability.storageDir": str(self.root / "ha"), **config}
        self.env["TAILRACE_CONFIG"] = str(self.write("config.yaml", json.dumps(config)))
        self.env["TAILRACE_TOKEN"] = "a-token-for-this-test"
        self.config = Config(config)
        self.jobmanagers = []
        self.taskmanagers = []
        self._connection = None

    def __exit__(self, *_):
        self._hang_up()
        super().__exit__()

    def start_jobmanager(self, port=0):
        started = self.start("jobmanager", f"-Djobmanager.rpc.port={port}")
        started.address = started.wait_for_output(r"listens on (\S+)\.\n")[1]
        started.port = int(started.address.rpartition(":")[2])
        if not self.config.highly_available:
            self.env["TAILRACE_JOBMANAGER"] = started.address
            self._hang_up()
        self.jobmanagers.append(started)
        return started

    def start_taskmanagers(self, count=1, slots=2, env=None):
        started = [self.start("taskmanager", "--slots", slots, env=env) for _ in range(count)]
        for taskmanager in started:
            taskmanager.wait_for_output("is attached")
        self.taskmanagers += started
        return started

    def leader(self):
        """The living JobManager that has said that it leads in the highest epoch."""

        def epoch(jobmanager):
            said = re.findall(r"leader, in epoch (\d+)", jobmanager.output)
            return int(said[-1]) if said and jobmanager.poll() is None else 0

        wait_until(lambda: any(map(epoch, self.jobmanagers)), "a leader")
        return max(self.jobmanagers, key=epoch)

    def taskmanager_of(self, job):
        above = {each.pid for each in psutil.Process(self.slot_pids(job)[0]).parents()}
        return next(each for each in self.taskmanagers if each.pid in above)

    @property
    def connection(self):
        if self._connection is None:
            address = self.env.get("TAILRACE_JOBMANAGER")
            self._connection = Connection(address, self.token, self.config)
        return self._connection

    def status(self, job):
        with suppress(NoSuchJob, Unreachable):
            self.connection.find_leader(patient=False)
            return plain(self.connection.status(job))

    def _hang_up(self):
        if self._connection is not None:
            self._connection.__exit__()
        self._connection = None


@contextmanager
def frozen(process):
    """Stop a process and all that descend from it, as a paused machine would."""
    top = psutil.Process(process.pid)
    family = [top, *top.children(recursive=True)]
    for member in family:
        member.suspend()
    try:
        yield
    finally:
        for member in reversed(family):
            with suppress(psutil.NoSuchProcess):
                member.resume()

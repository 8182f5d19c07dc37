"""A whole installation: four servers, a highly available cluster, and three jobs under load.

Invariant: a job that ends unasked, a process that does, and output that stops moving for longer
than the deadline are each a Violation. Nothing else depends on how fast the machine is.
"""

import json
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import grpc

from tailrace_core import rpc
from tailrace_core.job_states import ENDED
from tailrace_proto import client_pb2
from tailrace_proto.client_pb2_grpc import JobsStub
from tailrace_proto.job_pb2 import Failure
from tests.chaos.bank_load import BankLoad
from tests.chaos.event_loads import FileLoad, KafkaLoad
from tests.chaos.load import Violation
from tests.chaos.machines import JobManager, TaskManager
from tests.support.cluster import Shell
from tests.support.servers import Kafka, Minio, Postgres, ZooKeeper
from tests.support.servers.server import LOOPBACK

DEADLINE_S = 240
_POLL_S = 0.2
_TOKEN = "a-token-for-this-run"


class Loopback:
    """The place for an installation that needs no faults. `sandbox.Sandbox` is the other."""

    def add_server(self):
        return LOOPBACK

    def add_machine(self, name):
        """Its address, and what to put before a command to run it there."""
        return LOOPBACK, []

    def add_disk(self, folder):
        folder.mkdir(parents=True)
        return folder

    def close(self):
        pass


@dataclass(frozen=True)
class Plan:
    seed: int
    taskmanagers: int
    rows_per_s: int
    tick_s: float
    """Between checkpoints, and between pieces of input."""
    ttl: str
    lease_s: float
    """Also the heartbeat timeout."""
    leak: bool = False


@dataclass(frozen=True)
class View:
    """What the leader says. It is empty while none answers."""

    leader: JobManager | None = None
    jobs: tuple[client_pb2.JobStatus, ...] = ()

    @property
    def running(self):
        return [job for job in self.jobs if job.state == client_pb2.RUNNING]

    @property
    def slots(self):
        return [slot for job in self.jobs for slot in job.slots if slot.pid]


class Installation(ExitStack):
    def __init__(self, folder, place, plan):
        super().__init__()
        self.folder, self.place, self.plan = folder, place, plan
        self.machines, self.loads = [], []
        self._leader = None
        self._viewing, self._view, self._view_expires = threading.Lock(), View(), 0
        self._unexpected = []
        """Outages that were taken for faults of the job's code, three of which would end it."""

    def open(self):
        self.servers = [self._serve(kind) for kind in (Minio, ZooKeeper, Kafka, Postgres)]
        self.minio, self.zookeeper, self.kafka, self.postgres = self.servers
        self.bucket = self.minio.new_bucket()
        self._start_cluster()
        self.output_disk = self.place.add_disk(self.folder / "output")
        self.bank = BankLoad(self.plan, self.postgres)
        self.loads = [
            FileLoad(self.plan, self.folder / "input", self.output_disk / "files"),
            KafkaLoad(self.plan, self.kafka),
            self.bank,
        ]
        self._run_for_each_job(lambda load: ["run", "-d", "-p", 2, *load.arguments])
        for load in self.loads:
            load.start()
        self.catch_up()

    def view(self):
        """Callers on several threads share one that is a moment old."""
        with self._viewing:
            if time.monotonic() >= self._view_expires:
                self._view = self._ask_for_view()
                self._view_expires = time.monotonic() + _POLL_S / 2
            return self._view

    def _ask_for_view(self):
        for jobmanager in sorted(self.jobmanagers, key=lambda each: each is not self._leader):
            with suppress(grpc.RpcError):
                everything = client_pb2.ListRequest(include_ended=True)
                jobs = self.call(jobmanager, "List", everything, self.plan.lease_s).jobs
                self._leader = jobmanager
                self._unexpected += [
                    job.failure for job in jobs if job.failure.kind == Failure.USER_CODE
                ][:1]
                return View(jobmanager, tuple(jobs))
        return View()

    def call(self, jobmanager, method, request, timeout_s):
        """One call to one JobManager, with no search for the leader, which could take long."""
        with rpc.sync_channel(jobmanager.address, None) as channel:
            call = getattr(JobsStub(channel), method)
            return call(request, metadata=rpc.credentials(_TOKEN), timeout=timeout_s)

    def check_health(self):
        for machine in self.machines:
            machine.check_alive()
        for load in self.loads:
            load.check_feeder()
        for job in (view := self.view()).jobs:
            if job.state in ENDED:
                raise Violation(f"The job {job.name!r} ended: {job.failure}")
        if self._unexpected:
            raise Violation(f"A job restarted for an unexpected error: {self._unexpected[0]}")
        return view

    def catch_up(self):
        """Wait until every job runs, and its output shows input that is newer than this call."""
        self._wait_for_output({load: load.fed + 1 for load in self.loads})

    def check_output(self, complete=False):
        """The size of each job's output."""
        sizes = {}
        for load in self.loads:
            try:
                sizes[load.name] = load.check(complete)
            except Violation as violation:
                raise Violation(f"The job {load.name!r}: {violation}") from None
        return sizes

    def finish(self):
        """End the input, drain the jobs, and check all output."""
        for load in self.loads:
            load.stop()
        self._wait_for_output({load: load.fed for load in self.loads})
        self._run_for_each_job(lambda load: ["stop", load.name, "--drain"])
        sizes = self.check_output(complete=True)
        for machine in self.machines:
            if found := machine.said(r"(?s)[^\n]*\nTraceback \(most recent.{,3000}"):
                raise Violation(f"{machine.name} logged an unexpected error:\n{found[0]}")
        deadline = time.monotonic() + DEADLINE_S
        while left := self._leftovers():
            if time.monotonic() > deadline:
                raise Violation(f"The jobs have ended, and left these behind: {left[:20]}")
            time.sleep(_POLL_S)
        return sizes

    def _leftovers(self):
        left = [key for key in self.minio.client().find(self.bucket) if "/savepoints/" not in key]
        for taskmanager in self.taskmanagers:
            # All but its own process and its template.
            left += [*taskmanager.family()[2:], *taskmanager.disk.glob("*/*/")]
        return left

    def _run_for_each_job(self, arguments):
        for command in [self.shell.start(*arguments(load)) for load in self.loads]:
            if command.wait(DEADLINE_S):
                raise Violation(f"A command failed: {command.output}")

    def _wait_for_output(self, wanted):
        before = None
        while True:
            shown = {load: min(load.shown(), wanted[load]) for load in self.loads}
            if shown != before:
                before, deadline = shown, time.monotonic() + DEADLINE_S
            behind = [load for load in self.loads if shown[load] < wanted[load]]
            if len(self.check_health().running) == len(self.loads) and not behind:
                return
            if time.monotonic() > deadline:
                lags = [f"{each.name} shows {shown[each]} of {wanted[each]}" for each in behind]
                raise Violation(f"A hang, or lost rows: after {DEADLINE_S} s, {', '.join(lags)}.")
            time.sleep(_POLL_S)

    def _serve(self, kind):
        folder = self.place.add_disk(self.folder / kind.name)
        server = kind(folder, host=self.place.add_server())
        self.callback(server.stop)
        server.start()
        return server

    def _start_cluster(self):
        plan = self.plan
        config = self.minio.config | self.zookeeper.ha_config("chaos", plan.lease_s)
        config |= {
            "high-availability.storageDir": f"s3://{self.bucket}/ha",
            "state.checkpoints.dir": f"s3://{self.bucket}/checkpoints",
            "state.savepoints.dir": f"s3://{self.bucket}/savepoints",
            "execution.checkpointing.interval": f"{plan.tick_s * 1000:.0f}ms",
            "heartbeat.timeout": f"{plan.lease_s}s",
        }
        self.shell = shell = self.enter_context(Shell(self.folder / "cluster"))
        shell.env |= {
            "TAILRACE_CONFIG": str(shell.write("config.yaml", json.dumps(config))),
            "TAILRACE_TOKEN": _TOKEN,
            "AWS_EC2_METADATA_DISABLED": "true",
            "PYTHONFAULTHANDLER": "1",
        }
        self.jobmanagers = [JobManager(f"jm{n}", shell, self.place) for n in range(2)]
        self.taskmanagers = [
            TaskManager(f"tm{n}", shell, self.place, slots=3) for n in range(plan.taskmanagers)
        ]
        self.machines = self.jobmanagers + self.taskmanagers
        for machine in self.machines:
            machine.boot()

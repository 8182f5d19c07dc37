"""The user, who calls the real client service, and runs the job again until it has finished.

Invariant: a job may end only for a reason that the user gave it, or that the manual names.
"""

import functools

from tailrace_core.errors import ClusterError
from tailrace_proto.client_pb2 import (
    JobRef,
    JobState,
    RescaleRequest,
    SavepointRequest,
    SubmitRequest,
)
from tailrace_proto.job_pb2 import Failure, JobGraph
from tests.simulation.job import step_infos
from tests.simulation.kernel import kernel
from tests.simulation.scenario import CHECKPOINTS, JOB, backends, draw_parallelism

_LOOK_EVERY_S = 0.04
_FINISH_WITHIN_S = 20
_EXCUSES = {
    "committed after this savepoint": "path: a start behind the output is refused",
    "in the memory of a JobManager that is gone": "path: a memory job is not taken over",
    "The job's code": "path: a job whose submit failed is not taken over",
    "Another run has used": "path: a job that was replaced is not taken over",
    "_job.json was changed or deleted": "path: a job fails on a late write of its predecessor",
    "does not answer": "path: a job ends with its record in doubt",
}


def _newest(record):
    """How the paths of its newest checkpoint, and of a savepoint of that, end."""
    return tuple(f"{record.run_id}{joint}{record.retained[-1]}" for joint in ("-", "/chk-"))


class _Context:
    async def abort(self, code, details):
        raise ClusterError(details)


class User:
    def __init__(self, world):
        self._world = world
        self._calls = []
        """Those that are not yet answered, each with its server."""
        self._submits = 0
        self._savepoints = []
        self._judged = set()
        self._given_up = set()
        """Runs whose output was left for a new target. A late write can bring their record back."""
        self.wishes = []
        """Requests that wait for the job to run."""
        kernel.after(0.005, kernel.outside, self._look)

    def savepoint(self):
        self._call("Savepoint", SavepointRequest(job=JOB))

    def stop(self):
        self._call("Stop", SavepointRequest(job=JOB))

    def drain(self):
        self._call("Stop", SavepointRequest(job=JOB, drain=True), "Drain")

    def rescale(self):
        self._call("Rescale", RescaleRequest(job=JOB, parallelism=draw_parallelism(kernel.random)))

    def cancel(self):
        self._call("Cancel", JobRef(job=JOB))

    def submit_again(self):
        if not self._world.invariants.finished:
            self._submit()

    def sees_it_running(self):
        leader = self._world.leader()
        reports = leader.server.cluster.reports() if leader else ()
        return any(report.status.state == JobState.RUNNING for report in reports)

    def _look(self):
        world, invariants = self._world, self._world.invariants
        kernel.after(_LOOK_EVERY_S, kernel.outside, self._look)
        leader = world.leader()
        if kernel.now > max(world.faults.calm_from, world.started) + _FINISH_WITHIN_S:
            reports = leader.server.cluster.reports() if leader else []
            state = reports[-1].status if reports else "No job is known."
            kernel.fail("progress", f"The job does not finish. Calls: {self._calls}. {state}")
        if leader is None or leader.backlog is not None:
            return
        if self.wishes and self.sees_it_running():
            self.wishes.pop()()
        cluster = leader.server.cluster
        for report in cluster.reports():
            self._judge(report, closed=report.ended and not cluster.jobs)
        if cluster.jobs or cluster.recovering or any(s is leader.server for s, _ in self._calls):
            return
        if not invariants.finished:
            self._submit()
        elif kernel.now > world.faults.calm_from and not world.slots():
            invariants.at_the_end()
            kernel.running = False

    def _judge(self, report, closed):
        status = report.status
        for _, failure in report.failures:
            if failure.kind != Failure.OUTAGE and not any(e in failure.message for e in _EXCUSES):
                kernel.fail("no crash", f"{failure.message}\n{failure.traceback}")
        if not closed or report in self._judged:
            return
        self._judged.add(report)
        kernel.note(f"path: a job ends as {JobState.Name(status.state)}", status.failure.message)
        if any("taken over" in notice.text for notice in status.notices):
            kernel.note("path: a job was taken over by another JobManager")
        if status.state != JobState.FAILED:
            self._world.invariants.ended(status)
        elif excuse := next((e for e in _EXCUSES if e in status.failure.message), None):
            kernel.note(_EXCUSES[excuse])
        else:
            kernel.fail("no crash", status.failure.message)

    def _submit(self):
        world, scenario, random = self._world, self._world.scenario, kernel.random
        parallelism, backend, start = scenario.parallelism, scenario.backend, {}
        record = world.invariants.record
        if self._submits:
            parallelism, backend = (
                draw_parallelism(random),
                random.choice(backends(scenario.cluster)),
            )
        if record is not None and record.in_memory:
            if self._is_idle():
                kernel.note("path: a memory job begins anew")
                world.invariants.begin_anew()
                self._savepoints.clear()
                self._given_up.add(record.run_id)
        elif record is not None and record.run_id in self._given_up:
            start = {"fresh": True}
        elif record is not None and self._is_idle() and random.random() < 0.6:
            retained = [f"{CHECKPOINTS}/{JOB}/{record.run_id}/chk-{n}" for n in record.retained]
            places = [*self._savepoints, *retained, *retained[:1]]
            # No sink can refuse to go back behind a commit that is still on its way to it.
            if kernel.now < world.faults.calm_from or world.slots():
                places = [p for p in places if record.retained and p.endswith(_newest(record))]
            if places:
                start = {"restore_from": random.choice(places), "fresh": random.random() < 0.3}
        self._submits += 1
        config = {"parallelism.default": str(parallelism), "state.backend": backend}
        graph = JobGraph(name=JOB, steps=step_infos(world.invariants.target), config=config)
        kernel.say("submits", config, start)
        self._call("Submit", SubmitRequest(graph=graph, **start))

    def _is_idle(self):
        leader = self._world.leader()
        return leader and not (leader.server.cluster.jobs or leader.server.cluster.recovering)

    def _call(self, method, request, name=None):
        if (leader := self._world.leader()) is None:
            return
        server, name = leader.server, name or method
        self._calls.append(call := (server, name))
        kernel.say("asks for", name)
        if name == "Drain":
            self._world.invariants.drain_asked = True

        def begin():
            handler = server.call(getattr(server.jobs, method)(request, _Context()))
            handler.add_done_callback(functools.partial(self._answered, call))

        kernel.after(0, leader, begin)

    def _answered(self, call, handler):
        self._calls.remove(call)
        if handler.cancelled():
            return
        if error := handler.exception():
            kernel.note(f"user: {call[1]} is refused", error)
            return
        kernel.note(f"user: {call[1]} succeeds")
        if call[1] in ("Savepoint", "Stop", "Drain"):
            path = handler.result().path
            if self._world.invariants.promised(path):
                self._savepoints.append(path)

"""Feed the state machine its events and the time, and carry out its actions.

Invariant: only the event loop's thread touches the state machine, and it never waits for storage.
"""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_jobmanager.actions import Action, Announce, Disconnect, Perform, Reply, Send
from tailrace_jobmanager.cluster import Cluster
from tailrace_jobmanager.events import (
    CancelAsked,
    Event,
    JobAdmitted,
    Request,
    TimePassed,
    WorkDone,
)
from tailrace_jobmanager.job_files import JobFiles
from tailrace_jobmanager.plan import JobPlan
from tailrace_proto.worker_pb2 import Heartbeat, WorkerCommand

Link = asyncio.Queue[WorkerCommand | None]
"""Commands on their way to one TaskManager. None ends the stream."""

_HALTED = "The JobManager no longer leads. `tailrace list -a` shows whether this took effect."

_log = logging.getLogger("tailrace.jobmanager")


def in_thread[T](call: Callable[[], T]) -> asyncio.Future[T]:
    """A daemon thread each: nothing queues behind a slow clean-up, and no exit waits for one."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="jobmanager-storage", daemon=True).start()
    return asyncio.wrap_future(result)


class Driver:
    def __init__(self, config: Config, epoch: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        # Times read as wall-clock times, but a step of the wall clock fires no timeout.
        self._clock_offset_s = time.time() - self._loop.time()
        self.cluster = Cluster(
            epoch or self._now_ms(), config.heartbeat_interval_ms, config[options.HEARTBEAT_TIMEOUT]
        )
        self.links: dict[str, Link] = {}
        self.vitals: dict[str, tuple[int, Heartbeat]] = {}
        """Each TaskManager's latest heartbeat, and its time."""
        self.files: dict[str, JobFiles] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms: int | None = None
        self._request_ids = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._changes: dict[str, asyncio.Event] = {}
        self._halted = False

    def admit(self, plan: JobPlan, files: JobFiles, canceled: bool = False) -> None:
        self.files[plan.job_id] = files
        self.post(JobAdmitted(plan))
        if canceled:
            self.post(CancelAsked(plan.job_id))

    def halt(self) -> None:
        """Decide nothing more, end the TaskManagers' streams, and leave no request waiting."""
        self._halted = True
        self.set_timer(None)
        for link in self.links.values():
            link.put_nowait(None)
        for request_id in list(self._replies):
            self._carry_out(Reply(request_id, refusal=_HALTED))

    def post(self, event: Event) -> None:
        if self._halted:
            return
        for action in self.cluster.handle(event, self._now_ms()):
            self._carry_out(action)
        for job_id in self.files.keys() - self.cluster.jobs.keys():
            del self.files[job_id]
        if self.cluster.wake_ms != self._timer_ms:
            self.set_timer(self.cluster.wake_ms)

    async def ask(self, make_request: Callable[[int], Request]) -> Reply:
        request_id = next(self._request_ids)
        if self._halted:
            return Reply(request_id, refusal=_HALTED)
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._replies[request_id] = reply
        self.post(make_request(request_id))
        return await asyncio.shield(reply)

    async def changed(self, job_id: str, timeout_s: float | None = None) -> None:
        """Wait for the next change in a live job's status."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changes.setdefault(job_id, asyncio.Event()).wait()

    def set_timer(self, wake_ms: int | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_ms = wake_ms
        if wake_ms is not None:
            self._timer = self._loop.call_at(wake_ms / 1000 - self._clock_offset_s, self._wake)

    def _wake(self) -> None:
        self._timer_ms = None
        self.post(TimePassed())

    def _now_ms(self) -> int:
        return round((self._loop.time() + self._clock_offset_s) * 1000)

    def _carry_out(self, action: Action) -> None:
        match action:
            case Send(worker_id, command):
                self.links[worker_id].put_nowait(command)
            case Disconnect(worker_id):
                _log.warning("TaskManager %s sent no heartbeat, and is dropped.", worker_id)
                self.links.pop(worker_id).put_nowait(None)
            case Perform(work_id, job_id, work):
                files = self.files[job_id]
                outcome = in_thread(lambda: files.perform(work))
                outcome.add_done_callback(lambda _: self.post(WorkDone(work_id, outcome.result())))
            case Reply():
                self._replies.pop(action.request_id).set_result(action)
            case Announce(job_id) if job_id in self._changes:
                self._changes.pop(job_id).set()

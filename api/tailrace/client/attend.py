"""Submit a job and stay with it until it ends, or the user has had enough.

Invariant: however the wait ends, the user is told whether the job still runs and how to go on.
"""

import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tailrace.client import uncaught
from tailrace.client.connection import Connection, NoSuchJob, Unreachable
from tailrace.client.progress import Progress
from tailrace.client.result import JobResult, describe_end, how_to_resume, job_failed
from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, JobFailed
from tailrace_core.job_states import ENDED
from tailrace_proto import client_pb2
from tailrace_proto.client_pb2 import JobStatus, SubmitRequest


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    def leave(*_: object) -> None:
        raise SystemExit(128 + signal.SIGTERM)

    ours_to_handle = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )
    if ours_to_handle:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours_to_handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_under_way(status: JobStatus) -> bool:
    return status.state == client_pb2.RUNNING or bool(status.waiting_for or status.restarts)


class Attendant:
    def __init__(self, connection: Connection, request: SubmitRequest, embedded: bool) -> None:
        self._connection = connection
        self._request = request
        self._embedded = embedded
        self._progress = Progress(quiet=request.transient or request.check_only)
        self._status: JobStatus | None = None

    def attend(self, detached: bool) -> JobResult:
        """A detached job is left once its slots have accepted it, or it has to wait for some."""
        status = self.start(detached)
        if detached:
            if status.waiting_for:
                self._progress.say(f"Waiting for {status.waiting_for}")
            self._progress.say(f"Detached. Follow it with `{self._command('status')}`.")
            print(status.id, flush=True)
            return JobResult.of(status)
        return self._conclude(status)

    @property
    def status(self) -> JobStatus:
        """The latest that it has heard."""
        assert self._status
        return self._status

    def see_out(self) -> JobResult:
        """Follow a job that was started detached to its end, saying only its notices."""
        self._progress.quieten()
        return self._conclude(self._follow(self.status, detached=False))

    def start(self, detached: bool) -> JobStatus:
        try:
            with _sigterm_as_exit():
                status = self._follow(self._submit(), detached)
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if isinstance(interrupt, KeyboardInterrupt):
                uncaught.silence(interrupt)
            self._progress.say(self._give_up())
            raise
        finally:
            self._progress.clear()
        if status.state == client_pb2.FAILED:
            raise job_failed(status)
        return status

    def _conclude(self, status: JobStatus) -> JobResult:
        if status.state == client_pb2.FAILED:
            raise job_failed(status)
        self._progress.summarise(status)
        if status.state == client_pb2.CANCELED:
            raise JobFailed(describe_end(status))
        if self._request.check_only:
            self._progress.say(f"Job {status.name!r} passed the check. Nothing was run.")
        return JobResult.of(status)

    def _submit(self) -> JobStatus:
        self._status = self._connection.call(self._connection.jobs.Submit, self._request, None)
        self._progress.started(self._status)
        if not (self._request.transient or self._request.check_only):
            # What is no terminal may be a log, where a key must not end up.
            signs_in = sys.stderr.isatty()
            with suppress(Unreachable):
                url = self._connection.page_url(self._status.id, signs_in)
                self._progress.say(f"Web UI: {url}")
                if not signs_in:
                    self._progress.say(f"For a link that signs in, run `{self._command('ui')}`.")
        return self._status

    def _follow(self, submitted: JobStatus, detached: bool) -> JobStatus:
        while True:
            try:
                for status in self._connection.watch(submitted.id):
                    self._status = status
                    self._progress.update(status)
                    if status.state in ENDED or (detached and _is_under_way(status)):
                        return status
            except NoSuchJob:
                raise ClusterError(
                    f"The JobManager at {self._connection.address} has not taken over job "
                    f"{submitted.name!r}: it ended just as the last JobManager was lost, or was "
                    "not one to be kept. Check its output, then run it again if need be."
                ) from None
            except Unreachable:
                self._await_successor(submitted.name)

    def _await_successor(self, name: str) -> None:
        lost = f"Lost the JobManager at {self._connection.address}"
        if not self._embedded:
            self._progress.say(f"{lost}. Waiting for it, or for its successor.")
        try:
            self._connection.find_leader(patient=not self._embedded)
        except Unreachable:
            raise ClusterError(
                f"{lost} while job {name!r} was running. When it is back, look for the job with "
                "`tailrace list -a`; if it is gone, run it again to resume from its checkpoint."
            ) from None

    def _give_up(self) -> str:
        status = self._status
        if status is None:
            if self._embedded:
                return "Interrupted before the job started."
            return "Interrupted while submitting. `tailrace list` shows whether the job started."
        if self._request.transient or self._request.check_only:
            self._connection.cancel(status.id)
            return "Interrupted: the job was canceled."
        if not self._embedded:
            return (
                f"Interrupted: job {status.name!r} keeps running on {self._connection.address}. "
                f"End it with `{self._command('cancel')}`."
            )
        # Where a cancel would delete the checkpoint, the job just ends with its cluster.
        if Config(self._request.graph.config)[options.RETAIN_ON_CANCEL]:
            status = self._connection.cancel(status.id)
            self._progress.summarise(status)
            if status.state == client_pb2.FINISHED:
                return "Interrupted, but the job had already finished."
        without_fresh = " Leave out --fresh." if self._request.fresh else ""
        return f"Interrupted. {how_to_resume(status)}{without_fresh}"

    def _command(self, verb: str) -> str:
        where = [] if self._embedded else ["-m", self._connection.address]
        return shlex.join(["tailrace", verb, *where, self.status.id])

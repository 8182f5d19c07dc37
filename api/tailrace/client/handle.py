"""A job that runs on while the code that started it does.

Invariant: a thread follows the job to its end and then closes its session, so an embedded cluster
goes with its job, or with the interpreter, whether or not anyone waits. No call waits for
another, so a job can be canceled while its savepoint hangs.
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from tailrace.client.attend import Attendant
from tailrace.client.connection import Connection
from tailrace.client.result import JobResult
from tailrace.client.session import Session
from tailrace_core.errors import ClusterError
from tailrace_core.job_states import ENDED
from tailrace_core.messages import plain
from tailrace_core.storage import absolute_url
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_proto.client_pb2 import JobState, RescaleRequest, SavepointRequest

_ANSWERS_COME_WITHIN_S = 10.0


class _Ended(ClusterError):
    """The job has ended, so there is nothing to act on."""


class JobHandle:
    """What `execute_async` returns. Methods that act return once the action is done."""

    def __init__(self, session: Session, attendant: Attendant) -> None:
        self._session = session
        self._attendant = attendant
        self.id, self.name = attendant.status.id, attendant.status.name
        self.url = session.page_url(self.id, signs_in=True)
        """The job's page in the web UI. The link signs in."""
        self._outcome: Future[JobResult] = Future()
        self._calls = 0
        self._calls_changed = threading.Condition()
        self._closing = threading.Lock()
        threading.Thread(target=self._follow, name="tailrace-job", daemon=True).start()
        if session.embedded:
            # Unlike `atexit`, this runs while the cluster can still use threads.
            threading._register_atexit(self._leave)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<Job {self.name!r} ({self.id}): {self.state}>"

    @property
    def state(self) -> str:
        """Such as "RUNNING" or "FINISHED"."""
        return JobState.Name(self._attendant.status.state)

    def done(self) -> bool:
        """Whether the job has ended, in any way."""
        return self._outcome.done()

    def status(self) -> dict[str, Any]:
        """As `tailrace status --json` prints it, diagnosis and all. At most a moment old."""
        return plain(self._attendant.status)

    def wait(self, timeout: Duration | None = None) -> JobResult:
        """As `execute` would end. A TimeoutError or Ctrl-C leaves the job running."""
        seconds = None if timeout is None else parse_duration_ms(timeout) / 1000
        if not wait([self._outcome], seconds).done:
            raise TimeoutError(f"Job {self.name!r} has not ended after {seconds:g} s.")
        return self._outcome.result()

    def savepoint(self, directory: str | None = None) -> str:
        """Returns the savepoint's path."""
        with self._connection() as to:
            return to.call(to.jobs.Savepoint, self._saving(directory), timeout_s=None).path

    def stop(self, directory: str | None = None, drain: bool = False) -> str:
        """End at a savepoint, with the output committed. Returns its path."""
        with self._connection() as to:
            path = to.call(to.jobs.Stop, self._saving(directory, drain), timeout_s=None).path
        wait([self._outcome])
        return path

    def rescale(self, parallelism: int) -> None:
        """Change the parallelism, and wait until the job runs at it."""
        if not 1 <= parallelism <= 32768:
            raise ClusterError(f"The parallelism must be from 1 to 32768, not {parallelism}.")
        with self._connection() as to:
            request = RescaleRequest(job=self.id, parallelism=parallelism)
            to.call(to.jobs.Rescale, request, timeout_s=None)

    def cancel(self) -> None:
        """Does nothing to a job that has ended."""
        with suppress(_Ended), self._connection() as to:
            to.cancel(self.id)
        wait([self._outcome])

    def _saving(self, directory: str | None, drain: bool = False) -> SavepointRequest:
        url = absolute_url(directory) if directory else ""
        return SavepointRequest(job=self.id, directory=url, drain=drain)

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        with self._calls_changed:
            if self._attendant.status.state in ENDED:
                raise _Ended(f"Job {self.name!r} has ended as {self.state}.")
            self._calls += 1
        try:
            with self._session.another_connection() as connection:
                yield connection
        finally:
            with self._calls_changed:
                self._calls -= 1
                self._calls_changed.notify_all()

    def _follow(self) -> None:
        try:
            try:
                result = self._attendant.see_out()
            finally:
                # An embedded cluster would take the answer to the call that ended the job with it.
                with self._calls_changed:
                    self._calls_changed.wait_for(lambda: not self._calls, _ANSWERS_COME_WITHIN_S)
                self._close()
        except Exception as error:
            # Said here too, since the script may never call `wait`.
            print(str(error).partition("\n")[0], file=sys.stderr)
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(result)

    def _close(self) -> None:
        with self._closing:
            self._session.close()

    def _leave(self) -> None:
        if self._attendant.status.state not in ENDED:
            print(
                f"Job {self.name!r} ends with this process, and resumes from its last checkpoint "
                "when it is run again. To let it finish, call wait() on its handle.",
                file=sys.stderr,
            )
        self._close()

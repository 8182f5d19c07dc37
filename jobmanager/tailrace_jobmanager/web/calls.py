"""What an HTTP handler is given, and how it refuses.

Invariant: it acts on jobs only through the service that the command line calls, so both get the
same checks and the same words.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, cast

import grpc
import msgspec
from aiohttp import web

from tailrace_core.config import Config
from tailrace_jobmanager.jobs_service import Context, JobsService
from tailrace_jobmanager.report import JobReport
from tailrace_proto.client_pb2 import ClusterRequest, ClusterStatus, JobStatus

if TYPE_CHECKING:
    from tailrace_jobmanager.server import JobManager
    from tailrace_jobmanager.web.operations import Operations


_STATUS_OF = {grpc.StatusCode.NOT_FOUND: 404, grpc.StatusCode.UNAVAILABLE: 503}


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class _HttpContext:
    """All that the service wants of a gRPC context."""

    def invocation_metadata(self) -> tuple[()]:
        return ()

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise Refusal(_STATUS_OF.get(code, 409), details)


CONTEXT = cast(Context, _HttpContext())


@dataclass(frozen=True)
class Call:
    request: web.Request
    owner: JobManager
    config: Config
    operations: Operations
    has_token: bool
    """Rather than a link's key."""
    now_ms: int = field(default_factory=lambda: time.time_ns() // 1_000_000)

    @property
    def leads(self) -> bool:
        return self.owner.jobs is not None and not self.owner.jobs.closing

    @property
    def other_leader(self) -> str:
        return self.owner.candidate.leader if self.owner.candidate else ""

    @property
    def jobs(self) -> JobsService:
        if self.owner.jobs is None or not self.leads:
            leader = f"is at {self.other_leader}" if self.other_leader else "is not known"
            raise Refusal(503, f"This JobManager does not lead. The leader {leader}.")
        return self.owner.jobs

    def reports(self) -> list[JobReport]:
        assert self.jobs and self.owner.driver
        return self.owner.driver.cluster.reports()

    async def report(self) -> JobReport:
        return await self.jobs.find(self.request.match_info["jobid"], CONTEXT)

    def snapshot(self, report: JobReport) -> JobStatus:
        return self.jobs.snapshot(report, CONTEXT)

    def directory(self, named: str | None) -> str:
        """A link gets pasted into chats and tickets, so its key may write nowhere it likes."""
        if named and not self.has_token:
            raise Refusal(
                403,
                "A link's key saves only to the job's own savepoint directory. To name another, "
                "use the cluster's token, or `tailrace savepoint JOB DIRECTORY`.",
            )
        return named or ""

    async def cluster(self) -> ClusterStatus:
        return await self.jobs.Cluster(ClusterRequest(), CONTEXT)

    async def body[T](self, model: type[T]) -> T:
        try:
            return msgspec.json.decode(await self.request.read() or b"{}", type=model)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Refusal(400, f"Cannot use the request's JSON: {error}.") from None

    def number(self, name: str, least: int, most: int, default: int | None = None) -> int:
        text = self.request.query.get(name, "" if default is None else str(default))
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise Refusal(400, f"?{name}= must be a whole number from {least} to {most}.")
        return int(text)


@dataclass(frozen=True)
class Route:
    """The handler's docstring and return type describe it in the OpenAPI document."""

    method: str
    path: str
    handler: Callable[[Call], Awaitable[Any]]
    status: int = 200
    body: type | None = None
    query: dict[str, str] = field(default_factory=dict)
    """Each parameter's meaning."""
    public: bool = False

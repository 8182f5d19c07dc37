"""Serve clients: each call becomes an event, or reads what the state machine reports.

Invariant: a refusal is a gRPC status whose details name the cause and the cure.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from difflib import get_close_matches
from functools import partial
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from tailrace_core.cadence import refresh_interval_s
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, TailraceError
from tailrace_core.rpc import REACHED_AT_HEADER
from tailrace_core.storage import absolute_url
from tailrace_jobmanager.actions import Reply
from tailrace_jobmanager.admission import admit, already_running, checkpoints_url
from tailrace_jobmanager.candidate import STANDBY_CALLS_EVERY_S
from tailrace_jobmanager.custody import Custody
from tailrace_jobmanager.diagnosis.evidence import Circumstances
from tailrace_jobmanager.driver import Driver, in_thread
from tailrace_jobmanager.events import (
    CancelAsked,
    Request,
    RescaleAsked,
    SavepointAsked,
)
from tailrace_jobmanager.recovery import Recovery
from tailrace_jobmanager.report import JobReport
from tailrace_proto.client_pb2 import (
    CheckpointList,
    ClusterRequest,
    ClusterStatus,
    JobList,
    JobRef,
    JobState,
    JobStatus,
    ListRequest,
    LogRequest,
    RescaleRequest,
    SavepointRequest,
    SavepointResult,
    SubmitRequest,
    TaskManagerStatus,
)
from tailrace_proto.client_pb2_grpc import JobsServicer
from tailrace_proto.job_pb2 import LogEntries
from tailrace_proto.worker_pb2 import Heartbeat

type Context = grpc.aio.ServicerContext[Any, Any]

_WATCH_INTERVAL_S = 0.25
# Details travel in a header, percent-encoded, and gRPC drops headers above 8 KB.
_LONGEST_REFUSAL_BYTES = 2_400


class JobsService(JobsServicer):
    def __init__(
        self, driver: Driver, config: Config, custody: Custody, recovery: Recovery
    ) -> None:
        self._driver = driver
        self._cluster = driver.cluster
        self._config = config
        self._custody = custody
        self._recovery = recovery
        self._being_admitted: set[str] = set()
        self._standbys: dict[str, float] = {}
        self.web_url = ""
        self.address = ""
        """As it is advertised. Empty for an embedded run, which commands find by its folder."""
        self.closing = False
        """Jobs are being left to the next JobManager, so no client may take them for ended."""

    async def Submit(self, request: SubmitRequest, context: Context) -> JobStatus:
        await self._refuse_if_closing(context)
        try:
            # If the caller went away half way, nobody would release the job's name.
            return await asyncio.shield(self._submit(request))
        except (TailraceError, FileNotFoundError) as error:
            await _refuse(context, str(error))

    async def Get(self, request: JobRef, context: Context) -> JobStatus:
        return self.snapshot(await self.find(request.job, context), context)

    async def Watch(self, request: JobRef, context: Context) -> AsyncIterator[JobStatus]:
        report = await self.find(request.job, context)
        while not report.ended:
            shown = report.status.SerializeToString()
            yield self.snapshot(report, context)
            if report.status.SerializeToString() == shown:
                age_s = time.time() - report.status.started_ms / 1000
                await self._driver.changed(report.status.id, refresh_interval_s(age_s))
            report = await self._refresh(report, context)
        yield report.snapshot()

    async def List(self, request: ListRequest, context: Context) -> JobList:
        await self._refuse_if_closing(context)
        reports = [r for r in self._cluster.reports() if request.include_ended or not r.ended]
        return JobList(jobs=[self.snapshot(report, context) for report in reports])

    async def Cancel(self, request: JobRef, context: Context) -> JobStatus:
        report = await self.find(request.job, context)
        if report.status.id in self._cluster.recovering:
            self._recovery.cancel(report.status.id)
        self._driver.post(CancelAsked(report.status.id))
        while not report.ended:
            await self._driver.changed(report.status.id, _WATCH_INTERVAL_S)
            report = await self._refresh(report, context)
        return report.snapshot()

    async def Savepoint(self, request: SavepointRequest, context: Context) -> SavepointResult:
        return await self._savepoint(request, context, stop=False)

    async def Stop(self, request: SavepointRequest, context: Context) -> SavepointResult:
        return await self._savepoint(request, context, stop=True)

    async def Rescale(self, request: RescaleRequest, context: Context) -> JobStatus:
        report = await self._find_live(request.job, context)
        asked = partial(RescaleAsked, report.status.id, parallelism=request.parallelism)
        await self._ask(asked, context)
        return self.snapshot(report, context)

    async def Checkpoints(self, request: JobRef, context: Context) -> CheckpointList:
        report = await self.find(request.job, context)
        return CheckpointList(checkpoints=map(report.with_path, report.checkpoints))

    async def Logs(self, request: LogRequest, context: Context) -> AsyncIterator[LogEntries]:
        report, seen = await self.find(request.job, context), 0
        while True:
            ended, entries = report.ended, report.log.after(seen)
            seen = entries[-1].sequence if entries else seen
            yield LogEntries(entries=entries)
            if ended or not request.follow:
                return
            await self._driver.changed(report.status.id, _WATCH_INTERVAL_S)
            report = await self._refresh(report, context)

    async def Cluster(self, request: ClusterRequest, context: Context) -> ClusterStatus:
        await self._refuse_if_closing(context)
        now = time.monotonic()
        if request.standby:
            self._standbys[request.standby] = now + 5 * STANDBY_CALLS_EVERY_S
        self._standbys = {address: end for address, end in self._standbys.items() if end > now}
        return ClusterStatus(
            taskmanagers=map(self._taskmanager, self._cluster.pool.workers),
            web_url=self.web_url,
            checkpoints_url=checkpoints_url(self._config),
            standbys=list(self._standbys),
        )

    def snapshot(self, report: JobReport, context: Context) -> JobStatus:
        """With advice that fits this cluster, and commands that this caller can run."""
        if not self.address:
            return report.snapshot()
        said = dict(context.invocation_metadata() or ()).get(REACHED_AT_HEADER)
        pool = self._cluster.pool
        free = sum(map(pool.free_slots, pool.workers.keys() - pool.leaving))
        return report.snapshot(Circumstances(unquote(said) if said else self.address, free))

    def _taskmanager(self, worker_id: str) -> TaskManagerStatus:
        pool = self._cluster.pool
        worker = pool.workers[worker_id]
        heard_ms, vitals = self._driver.vitals.get(worker_id, (0, Heartbeat()))
        return TaskManagerStatus(
            id=worker_id,
            host=worker.host,
            pid=worker.pid,
            slots=worker.slots,
            free_slots=pool.free_slots(worker_id),
            memory_used_bytes=vitals.memory_used_bytes,
            memory_limit_bytes=vitals.memory_limit_bytes,
            cores=vitals.cores,
            heard_ms=heard_ms,
        )

    async def _submit(self, request: SubmitRequest) -> JobStatus:
        if refusal := self._cluster.pool.version_refusal(request.graph.versions):
            raise ClusterError(refusal)
        if request.check_only or request.transient:
            return await self._admit(request)
        name = request.graph.name
        live = (job.plan.graph.name for job in self._cluster.jobs.values() if job.plan.durable)
        recovering = (report.status.name for report in self._cluster.recovering.values())
        if name in (*self._being_admitted, *live, *recovering):
            raise already_running(name, "on this cluster")
        self._being_admitted.add(name)
        try:
            return await self._admit(request)
        finally:
            self._being_admitted.remove(name)

    async def _admit(self, request: SubmitRequest) -> JobStatus:
        plan, files = await in_thread(partial(admit, request, self._config, self._custody))
        self._driver.admit(plan, files)
        if plan.job_id not in self._cluster.jobs:
            raise ClusterError("The JobManager lost its lead. `tailrace list` shows what runs.")
        return self._cluster.jobs[plan.job_id].report.snapshot()

    async def _savepoint(
        self, request: SavepointRequest, context: Context, stop: bool
    ) -> SavepointResult:
        job_id = (await self._find_live(request.job, context)).status.id
        plan, files = self._cluster.jobs[job_id].plan, self._driver.files[job_id]
        try:
            directory = absolute_url(request.directory or plan.savepoints_url)
            if f"{directory}/".startswith(f"{plan.folder.url}/"):
                raise ClusterError(
                    f"{directory} is deleted with the job's checkpoints. Choose another directory."
                )
            # Found out now, a bad directory costs the job nothing.
            await in_thread(partial(files.check_writable, directory, job_id))
        except (TailraceError, FileNotFoundError) as error:
            await _refuse(context, str(error))
        drain = stop and request.drain
        asked = partial(SavepointAsked, job_id, directory=directory, stop=stop, drain=drain)
        return SavepointResult(path=(await self._ask(asked, context)).path)

    async def _ask(self, make_request: Callable[[int], Request], context: Context) -> Reply:
        reply = await self._driver.ask(make_request)
        if reply.refusal:
            await _refuse(context, reply.refusal)
        return reply

    async def _refuse_if_closing(self, context: Context) -> None:
        if self.closing:
            details = "The JobManager is stopping, or no longer leads."
            await _refuse(context, details, grpc.StatusCode.UNAVAILABLE)

    async def _refresh(self, report: JobReport, context: Context) -> JobReport:
        """A job that is taken over gets a new report when it is admitted."""
        await self._refuse_if_closing(context)
        return self._cluster.find(report.status.id) or report

    async def find(self, job: str, context: Context) -> JobReport:
        await self._refuse_if_closing(context)
        report = self._cluster.find(job)
        if report is None:
            names = {each.status.name for each in self._cluster.reports()}
            like = get_close_matches(job[:_LONGEST_REFUSAL_BYTES], names, n=1)
            cure = (
                f"Did you mean {like[0]!r}?"
                if like
                else "`tailrace list -a` shows those there are."
            )
            details = f"No job has the id or name {job!r}. {cure}"
            await _refuse(context, details, grpc.StatusCode.NOT_FOUND)
        return report

    async def _find_live(self, job: str, context: Context) -> JobReport:
        report = await self.find(job, context)
        if report.ended:
            name, state = report.status.name, JobState.Name(report.status.state)
            await _refuse(context, f"Job {name!r} is not running: it has ended as {state}.")
        if report.status.id in self._cluster.recovering:
            await _refuse(context, f"Job {job!r} is being taken over. Try again, or cancel it.")
        return report


async def _refuse(
    context: Context, details: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION
) -> NoReturn:
    encoded, half = details.encode(), _LONGEST_REFUSAL_BYTES // 2
    if len(encoded) > _LONGEST_REFUSAL_BYTES:
        details = (encoded[:half] + b" [...] " + encoded[-half:]).decode(errors="ignore")
    await context.abort(code, details)

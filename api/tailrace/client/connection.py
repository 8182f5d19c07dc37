"""Call one cluster's leading JobManager.

Invariant: every failure of a call leaves here as a ClusterError that names the cause and the
cure, and only calls that change nothing are ever repeated.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self
from urllib.parse import quote

import grpc

from tailrace_core import options, rpc
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, OutageError
from tailrace_core.ha.leaders import Leaders
from tailrace_core.tls import Tls
from tailrace_core.web_keys import page_url
from tailrace_proto import client_pb2
from tailrace_proto.client_pb2 import JobRef, JobStatus
from tailrace_proto.client_pb2_grpc import JobsStub
from tailrace_proto.job_pb2 import LogEntries

QUERY_TIMEOUT_S = 15.0
_ONE_OF_SEVERAL_TIMEOUT_S = 2.0
_SEARCH_EVERY_S = 0.1
# A frozen JobManager ends no stream, so each gets a time, after which the leader is sought again.
_WATCH_FOR_S = 2.0


class Unreachable(ClusterError):
    """No JobManager answers at the address."""


class NoSuchJob(ClusterError):
    """The JobManager knows no job of that id or name."""


class Connection:
    """`addresses` are separated by commas. With none, the high-availability store is asked."""

    def __init__(self, addresses: str | None, token: str, config: Config | None = None) -> None:
        config = config or Config()
        self._leaders = Leaders(addresses, config, token)
        self._tls = Tls.of(config)
        self._patience_s = config[options.CLIENT_TIMEOUT] / 1000
        self._token = token
        self._channel: grpc.Channel | None = None
        self._leader: JobsStub | None = None
        self.address = str(self._leaders)
        """The leader's, once it has been found."""

    @property
    def _metadata(self) -> tuple[tuple[str, str], ...]:
        return (*rpc.credentials(self._token), (rpc.REACHED_AT_HEADER, quote(self.address)))

    @property
    def jobs(self) -> JobsStub:
        return self._leader or self.find_leader(patient=False)

    def find_leader(self, patient: bool) -> JobsStub:
        """It waits for one if `patient`, or if an election is known to be under way."""
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                self._leader = self._search()
                return self._leader
            except Unreachable:
                if not (patient or self._leaders.elected) or time.monotonic() > deadline:
                    raise
            time.sleep(_SEARCH_EVERY_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up()
        self._leaders.close()

    def call[Request, Reply](
        self,
        method: grpc.UnaryUnaryMultiCallable[Request, Reply],
        request: Request,
        timeout_s: float | None = QUERY_TIMEOUT_S,
    ) -> Reply:
        """Call a method of `self.jobs`."""
        with self._explaining():
            return method(request, metadata=self._metadata, timeout=timeout_s)

    def status(self, job: str) -> JobStatus:
        return self.call(self.jobs.Get, JobRef(job=job))

    def cluster(self) -> client_pb2.ClusterStatus:
        return self.call(self.jobs.Cluster, client_pb2.ClusterRequest())

    def cancel(self, job: str) -> JobStatus:
        return self.call(self.jobs.Cancel, JobRef(job=job), timeout_s=None)

    def page_url(self, job_id: str, signs_in: bool) -> str:
        return page_url(self.cluster().web_url, job_id, self._token if signs_in else None)

    def logs(self, job: str, follow: bool) -> Iterator[LogEntries]:
        request = client_pb2.LogRequest(job=job, follow=follow)
        timeout_s = None if follow else QUERY_TIMEOUT_S
        with self._explaining():
            yield from self.jobs.Logs(request, metadata=self._metadata, timeout=timeout_s)

    def watch(self, job: str) -> Iterator[JobStatus]:
        while True:
            try:
                yield from self.jobs.Watch(
                    JobRef(job=job), metadata=self._metadata, timeout=_WATCH_FOR_S
                )
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise self._explain(error) from None
            self._leader = self._search()

    def _search(self) -> JobsStub:
        try:
            candidates = self._leaders.candidates()
        except OutageError as error:
            raise Unreachable(str(error)) from None
        problem = Unreachable(
            "No JobManager leads the cluster. Start one, or check high-availability.cluster-id."
        )
        several = len(candidates) > 1 or self._leaders.elected
        for address in candidates:
            if address != self.address or self._channel is None:
                self._hang_up()
                self.address = address
                self._channel = rpc.sync_channel(address, self._tls, pings=True)
            stub = JobsStub(self._channel)
            try:
                cluster = stub.Cluster(
                    client_pb2.ClusterRequest(),
                    metadata=self._metadata,
                    timeout=_ONE_OF_SEVERAL_TIMEOUT_S if several else QUERY_TIMEOUT_S,
                )
            except grpc.RpcError as error:
                if not isinstance(explained := self._explain(error), Unreachable):
                    raise explained from None
                problem = explained
                self._hang_up()
            else:
                self._leaders.note_leader(address, cluster.standbys)
                return stub
        raise problem

    def _hang_up(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = self._leader = None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def _explain(self, error: grpc.RpcError) -> ClusterError:
        match error.code():
            case grpc.StatusCode.UNAVAILABLE if self._leaders.note_refusal(error):
                return Unreachable(f"{self.address} does not lead. {error.details()}")
            case (
                grpc.StatusCode.UNAVAILABLE
                | grpc.StatusCode.DEADLINE_EXCEEDED
                | grpc.StatusCode.CANCELLED
            ):
                self._leader = None
                return Unreachable(
                    f"No JobManager answers at {self.address}. Check the address (-m HOST:PORT, "
                    "its RPC port), or start a local cluster with `tailrace cluster start`."
                    + rpc.tls_advice(error, self._tls)
                )
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return ClusterError(
                    f"The request is too large for the JobManager ({error.details()}). Read large "
                    f"data with a source, or raise its {options.MAX_REQUEST_SIZE.key}."
                )
            case grpc.StatusCode.UNAUTHENTICATED:
                return ClusterError(
                    f"The JobManager at {self.address} refused the token. Set TAILRACE_TOKEN to "
                    "the cluster's, which is in the file `token` of the JobManager's Tailrace "
                    "home (~/.tailrace)."
                )
            case grpc.StatusCode.NOT_FOUND:
                return NoSuchJob(error.details())
            case _:
                return ClusterError(error.details())

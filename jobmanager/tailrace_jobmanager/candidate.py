"""One JobManager's part in the election: wait for a term, and keep it as long as it can.

Invariant: it takes itself for the leader no longer than one lease past its last renewal.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from tailrace_core import rpc
from tailrace_core.errors import ClusterError, OutageError, TailraceError
from tailrace_core.ha import Deposed, Election, Term
from tailrace_core.ha.leaders import LEADER_HEADER, claimed_address, make_claim
from tailrace_core.tls import Tls
from tailrace_jobmanager.driver import in_thread
from tailrace_proto.client_pb2 import ClusterRequest
from tailrace_proto.client_pb2_grpc import JobsStub

STANDBY_CALLS_EVERY_S = 1.0
_POLL_S = 0.25
_RENEWALS_A_LEASE = 5

_log = logging.getLogger("tailrace.jobmanager")


class Candidate(grpc.GenericRpcHandler):
    """As a handler, it answers every call to a standby with the leader's address."""

    def __init__(self, election: Election, address: str, token: str, tls: Tls | None) -> None:
        self._election = election
        self._address = address
        self._token = token
        self._tls = tls
        self._claim = make_claim(address, token)
        self._last_said = ""
        self.leader = ""

    async def win(self) -> Term:
        """Raises ConfigError if the store refuses this JobManager."""
        calling = asyncio.create_task(self._keep_calling_the_leader())
        try:
            while True:
                try:
                    if term := await in_thread(partial(self._election.try_lead, self._claim)):
                        self._last_said = ""
                        return term
                    claim = await in_thread(self._election.leader)
                    self.leader = claimed_address(claim, self._token) if claim else ""
                    self._say(logging.INFO, f"Standing by. The leader is {self.leader or 'gone'}.")
                except (OutageError, ClusterError) as error:
                    self._say(logging.WARNING, f"Standing by. {error}")
                await asyncio.sleep(_POLL_S)
        finally:
            calling.cancel()
            self.leader = ""

    async def hold(self, term: Term) -> str:
        """Returns why the term ended."""
        loop, lease_s = asyncio.get_running_loop(), self._election.lease_s
        reason = "It could not renew its lease in time."
        try:
            async with asyncio.timeout(lease_s) as expiry:
                while True:
                    await asyncio.sleep(lease_s / _RENEWALS_A_LEASE)
                    asked = loop.time()
                    try:
                        await in_thread(term.renew)
                        expiry.reschedule(asked + lease_s)
                    except Deposed:
                        return "Its lease was taken from it."
                    except TailraceError as error:
                        _log.warning("The lease was not renewed. %s", error)
        except TimeoutError:
            return reason

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        refuse: Callable[..., Any] = self._refuse
        return grpc.stream_stream_rpc_method_handler(refuse)

    async def _refuse(self, _: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        details = f"This JobManager is a standby. The leader is {self.leader or 'not known'}."
        await context.abort(grpc.StatusCode.UNAVAILABLE, details, ((LEADER_HEADER, self.leader),))

    async def _keep_calling_the_leader(self) -> None:
        """The leader tells its clients of us, so that they need no access to the store."""
        while True:
            if not self.leader:
                await asyncio.sleep(_POLL_S)
                continue
            with suppress(grpc.aio.AioRpcError, TailraceError):
                async with rpc.aio_channel(self.leader, self._tls) as channel:
                    await JobsStub(channel).Cluster(
                        ClusterRequest(standby=self._address),
                        metadata=rpc.credentials(self._token),
                        timeout=STANDBY_CALLS_EVERY_S,
                    )
            await asyncio.sleep(STANDBY_CALLS_EVERY_S)

    def _say(self, level: int, text: str) -> None:
        if text != self._last_said:
            self._last_said = text
            _log.log(level, "%s", text)

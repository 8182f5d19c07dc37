"""Where the leading JobManager may be, for the processes that call it.

Invariant: an address from the store is used only if a holder of the cluster token put it there, so
that the right to write to the store is no way to be sent the token.
"""

import hmac
import secrets
from collections.abc import Iterable
from typing import Any

import grpc

from tailrace_core.config import Config
from tailrace_core.errors import ClusterError
from tailrace_core.ha import open_election

LEADER_HEADER = "tailrace-leader"
"""On a standby's refusal: the leader's address, or empty while there is none."""


def make_claim(address: str, token: str) -> str:
    """What a JobManager is known by in the store."""
    signed = f"{address} {secrets.token_hex(4)}"
    return f"{signed} {_signature(signed, token)}"


def claimed_address(claim: str, token: str) -> str:
    signed, _, signature = claim.rpartition(" ")
    if not hmac.compare_digest(signature.encode(), _signature(signed, token).encode()):
        raise ClusterError(
            "The leader named in the high-availability store has another token. Set "
            "TAILRACE_TOKEN to the cluster's, or give each cluster its own "
            "high-availability.cluster-id."
        )
    return signed.partition(" ")[0]


def _signature(text: str, token: str) -> str:
    return hmac.new(token.encode(), f"leader {text}".encode(), "sha256").hexdigest()[:32]


class Leaders:
    """`addresses` are separated by commas. With none, the high-availability store is asked."""

    def __init__(self, addresses: str | None, config: Config, token: str) -> None:
        self._given = addresses.split(",") if addresses else []
        self._token = token
        self._election = None if addresses else open_election(config)
        self._named_leader: list[str] = []
        self._members: list[str] = []
        self.elected = self._election is not None
        """Whether a leader that is missing is known to have a successor on the way."""

    def __str__(self) -> str:
        return ",".join(self._given) or "the address in the high-availability store"

    def published(self) -> str | None:
        """The address in the store, if one is used. It blocks, and may raise OutageError."""
        claim = self._election and self._election.leader()
        return claimed_address(claim, self._token) if claim else None

    def candidates(self) -> list[str]:
        """The likeliest first. It blocks, and may raise OutageError."""
        if self._election is not None:
            return [address] if (address := self.published()) else []
        return list(dict.fromkeys([*self._named_leader, *self._members, *self._given]))

    def note_leader(self, address: str, standbys: Iterable[str]) -> None:
        self._named_leader, self._members = [], [address, *standbys]

    def note_refusal(self, error: grpc.RpcError | grpc.aio.AioRpcError) -> bool:
        """Whether it is a standby's, which says where the leader is."""
        headers: Any = error.trailing_metadata() or ()
        for name, address in headers:
            if name == LEADER_HEADER:
                self.elected = True
                self._named_leader = [str(address)] if address else []
                return True
        return False

    def close(self) -> None:
        if self._election is not None:
            self._election.close()

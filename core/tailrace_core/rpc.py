"""Set up gRPC servers and channels.

Invariant: a server compares the token before it reads or deserialises any request body.
"""

import hmac
import os
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tailrace_core.errors import ClusterError
from tailrace_core.tls import Tls

# gRPC would print a line of its own whenever a peer goes away. We say what that means.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

REACHED_AT_HEADER = "tailrace-reached-at"
"""The address by which a client calls, for the commands that an answer suggests."""
_HEADER = "authorization"
_REFUSAL = (
    "The cluster token is missing or wrong. Set TAILRACE_TOKEN to the token of the JobManager, "
    "which keeps it in ~/.tailrace/token."
)

_LARGEST_MESSAGE = 2**31 - 1
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", _LARGEST_MESSAGE),
    # Proxy variables would capture traffic inside the cluster, on loopback too.
    ("grpc.enable_http_proxy", 0),
    # A restarted peer is found at once, and a new channel inherits no other channel's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_NO_PORT = "refused|resol|No route|unreachable"
_PING_EVERY_MS = 10_000
_PINGS = [
    ("grpc.keepalive_time_ms", _PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", 2 * _PING_EVERY_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _PING_EVERY_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


def credentials(token: str) -> tuple[tuple[str, str], ...]:
    """The metadata to pass on each call."""
    return ((_HEADER, f"Bearer {token}"),)


def sync_server(token: str, workers: int) -> grpc.Server:
    return grpc.server(
        ThreadPoolExecutor(workers, thread_name_prefix="rpc"),
        interceptors=[_SyncTokenCheck(token)],
        options=_server_options(_LARGEST_MESSAGE),
    )


def aio_server(token: str, max_request_bytes: int = _LARGEST_MESSAGE) -> grpc.aio.Server:
    return grpc.aio.server(
        interceptors=[_AioTokenCheck(token)], options=_server_options(max_request_bytes)
    )


def host_port(host: str, port: int) -> str:
    """Join a host and a port into an address, with the brackets that IPv6 needs."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def bind(
    server: grpc.Server | grpc.aio.Server, host: str, port: int, tls: Tls | None = None
) -> int:
    """Listen on `port`, or on a free port if it is 0, and return the port."""
    # gRPC is content with either of localhost's two addresses, so two servers could both bind.
    address = host_port("127.0.0.1" if host == "localhost" else host, port)
    try:
        if tls is not None:
            return server.add_secure_port(address, tls.server_credentials())
        return server.add_insecure_port(address)
    except RuntimeError:
        raise ClusterError(
            f"Cannot listen on {address}: the port is in use, or the address is not one of this "
            "machine's. Stop what is using it, or set another port or bind-host."
        ) from None


def sync_channel(address: str, tls: Tls | None = None, pings: bool = False) -> grpc.Channel:
    """With `pings`, even a call with no deadline fails once the peer is frozen or cut off."""
    extra = _PINGS if pings else []
    if tls is not None:
        return grpc.secure_channel(address, tls.channel_credentials(), _secure_options(tls) + extra)
    return grpc.insecure_channel(address, options=_CHANNEL_OPTIONS + extra)


def aio_channel(address: str, tls: Tls | None = None) -> grpc.aio.Channel:
    if tls is not None:
        return grpc.aio.secure_channel(address, tls.channel_credentials(), _secure_options(tls))
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)


def tls_advice(error: grpc.RpcError | grpc.aio.AioRpcError, tls: Tls | None) -> str:
    """What to add about TLS when a peer cannot be reached: nothing if no port was open."""
    details = error.details() or ""
    if error.code() != grpc.StatusCode.UNAVAILABLE or re.search(_NO_PORT, details):
        return ""
    if tls is None:
        return " If it uses TLS, set security.ssl.enabled and security.ssl.ca here too."
    return f" Check the security.ssl settings on both sides ({details})."


def _server_options(max_request_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(max_request_bytes, _LARGEST_MESSAGE)),
        # By default a second server shares a port with the first, and each gets some of the calls.
        ("grpc.so_reuseport", 0),
        # By default a caller that pings more than once in five minutes is cut off.
        ("grpc.http2.min_ping_interval_without_data_ms", _PING_EVERY_MS // 2),
    ]


def _secure_options(tls: Tls) -> list[tuple[str, Any]]:
    named = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return [*_CHANNEL_OPTIONS, *named]


def _carries(token: str, call: grpc.HandlerCallDetails) -> bool:
    given = dict(call.invocation_metadata or ()).get(_HEADER, "")
    return hmac.compare_digest(str(given).encode(), dict(credentials(token))[_HEADER].encode())


# A refusal is a stream-stream handler whatever the method's kind: the four kinds are the same on
# the wire, and this one is called before gRPC reads a request.


class _SyncTokenCheck(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if _carries(self._token, handler_call_details):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    def _refuse(requests: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)


class _AioTokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if _carries(self._token, handler_call_details):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    @staticmethod
    async def _refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)

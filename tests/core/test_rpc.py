"""The cluster token, and servers that want it on every kind of call."""

import asyncio
import stat
import subprocess
import sys
import threading

import grpc
import pytest

from tailrace_core import home, rpc
from tailrace_core.errors import ClusterError, ConfigError
from tests.support.servers.ports import free_port

TOKEN = "the-right-token"
KINDS = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


def echo_service(deserialised):
    def deserialise(body):
        deserialised.append(len(body))
        return body

    behaviours = {
        "unary_unary": lambda request, _: request,
        "unary_stream": lambda request, _: (yield request),
        "stream_unary": lambda requests, _: b"".join(requests),
        "stream_stream": lambda requests, _: (yield from requests),
    }
    handlers = {
        kind: getattr(grpc, f"{kind}_rpc_method_handler")(behaviour, deserialise)
        for kind, behaviour in behaviours.items()
    }
    return [grpc.method_handlers_generic_handler("Echo", handlers)]


@pytest.fixture
def deserialised():
    return []


@pytest.fixture
def sync_port(deserialised):
    server = rpc.sync_server(TOKEN, workers=2)
    server.add_generic_rpc_handlers(echo_service(deserialised))
    port = rpc.bind(server, "localhost", 0)
    server.start()
    yield port
    server.stop(None).wait()


@pytest.fixture
def aio_port(deserialised):
    async def start():
        server = rpc.aio_server(TOKEN)
        server.add_generic_rpc_handlers(echo_service(deserialised))
        port = rpc.bind(server, "127.0.0.1", 0)
        await server.start()
        return server, port

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server, port = asyncio.run_coroutine_threadsafe(start(), loop).result()
    yield port
    asyncio.run_coroutine_threadsafe(server.stop(None), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["sync_port", "aio_port"])
def port(request):
    return request.getfixturevalue(request.param)


def call(port, kind, body, metadata):
    with rpc.sync_channel(f"127.0.0.1:{port}") as channel:
        request = iter([body]) if kind.startswith("stream") else body
        reply = getattr(channel, kind)(f"/Echo/{kind}")(request, metadata=metadata, timeout=60)
        return b"".join(reply) if kind.endswith("stream") else reply


@pytest.mark.parametrize("kind", KINDS)
def test_the_token_is_checked_before_the_body_is_deserialised(port, kind, deserialised):
    for metadata in [(), rpc.credentials("wrong"), rpc.credentials(TOKEN[:-1])]:
        with pytest.raises(grpc.RpcError) as caught:
            call(port, kind, b"body", metadata)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert "TAILRACE_TOKEN" in caught.value.details()
    assert deserialised == []
    assert call(port, kind, b"body", rpc.credentials(TOKEN)) == b"body"
    assert deserialised == [4]


def test_a_large_message_passes_and_proxies_are_ignored(sync_port, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    body = b"x" * (9 << 20)

    async def echo():
        async with rpc.aio_channel(f"127.0.0.1:{sync_port}") as channel:
            method = channel.unary_unary("/Echo/unary_unary")
            return await method(body, metadata=rpc.credentials(TOKEN))

    assert asyncio.run(echo()) == body
    assert call(sync_port, "unary_unary", body, rpc.credentials(TOKEN)) == body


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_two_servers_cannot_share_a_port(port, host):
    with pytest.raises(ClusterError, match=f"{port}: the port is in use"):
        rpc.bind(rpc.sync_server(TOKEN, 1), host, port)


def test_processes_that_start_together_agree_on_one_private_token(tailrace_home):
    script = (
        "from tailrace_core.home import cluster_token as t; "
        "print(flush=True); input(); print(t(create=True))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen([sys.executable, "-c", script], umask=0, **pipes) for _ in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write("\n")
    assert {racer.communicate()[0].strip() for racer in racers} == {home.cluster_token()}
    assert [stat.S_IMODE(file.stat().st_mode) for file in tailrace_home.iterdir()] == [0o600]


def test_the_environment_beats_the_file(monkeypatch):
    home.cluster_token(create=True)
    monkeypatch.setenv("TAILRACE_TOKEN", "from-env\n")
    assert home.cluster_token() == "from-env"


def test_a_missing_empty_or_exposed_token_names_the_cure(tailrace_home):
    with pytest.raises(ClusterError, match="TAILRACE_TOKEN"):
        home.cluster_token()
    (tailrace_home / "token").touch(0o600)
    with pytest.raises(ConfigError, match="one line"):
        home.cluster_token(create=True)
    (tailrace_home / "token").chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        home.cluster_token()

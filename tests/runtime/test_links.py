"""What slots need of the network and the system: links that are watched, and open files."""

import queue
import resource
from pathlib import Path

import psutil
import pytest

from tailrace_core import rpc
from tailrace_core.errors import OutageError
from tailrace_proto.worker_pb2 import SlotId
from tailrace_taskmanager import exchange
from tailrace_taskmanager.elements import Barrier, Credit, Pace
from tailrace_taskmanager.exchange import Exchange
from tailrace_taskmanager.slot_settings import SlotSettings
from tailrace_taskmanager.template import Template
from tailrace_taskmanager.wire import decode_packet, encode_packet
from tests.support.relay import Relay


def test_any_damage_to_a_packet_is_an_outage():
    data = encode_packet([(0, Barrier(7))])
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flipped, *(data[:end] for end in range(len(data)))):
        with pytest.raises(OutageError, match="damaged on their way"):
            decode_packet(damaged)


@pytest.fixture
def link():
    """Two exchanges, not yet connected, and the queues of their packets and their failures."""
    settings = SlotSettings("token", "127.0.0.1", "127.0.0.1", 2, Path(), Path(), {})
    arrived, failures = queue.SimpleQueue(), queue.SimpleQueue()
    sender, receiver = (
        Exchange(
            SlotId(subtask=n), 2, settings, lambda _, packet: arrived.put(packet), failures.put
        )
        for n in range(2)
    )
    yield sender, receiver, arrived, failures
    sender._queues[1].put(None)  # Ends the thread that waits for its next packet.
    sender._send_now[1].set()
    for each in (sender, receiver):
        each._server.stop(None).wait()


def test_what_goes_with_rows_shares_a_message_and_no_barrier_overtakes_it(monkeypatch, link):
    sender, receiver, arrived, _ = link
    sender.connect([sender.address, receiver.address])
    sender.send(1, [(0, Pace(2))])
    assert arrived.get(timeout=60) == [(0, Pace(2))], "a busy slot does not flush"
    monkeypatch.setattr(exchange, "_TOGETHER_S", 3600)
    sender.send(1, [(0, Credit(1, 5))])
    sender.send(1, [(0, Pace(3))])
    sender.flush()
    assert arrived.get(timeout=60) == [(0, Credit(1, 5)), (0, Pace(3))]
    sender.send(1, [(0, Pace(4))])
    sender.send(1, [(0, Barrier(7))])
    assert arrived.get(timeout=60) == [(0, Pace(4)), (0, Barrier(7))]


def test_a_link_between_slots_that_falls_silent_fails_the_attempt(monkeypatch, link):
    sender, receiver, arrived, failures = link
    # The first ping comes soon. A slow machine that answers it late only fails the link sooner.
    monkeypatch.setattr(rpc, "_PINGS", [(name, value // 20) for name, value in rpc._PINGS])
    relay = Relay(int(receiver.address.rpartition(":")[2]))
    sender.connect([sender.address, relay.address])
    sender.send(1, [(0, Barrier(7))])
    assert arrived.get(timeout=60) == [(0, Barrier(7))]
    with relay.cut():
        failure = failures.get(timeout=60)
    relay.close()
    assert isinstance(failure, OutageError)
    assert "lost its connection to subtask 1" in str(failure)


def test_slots_may_open_as_many_files_as_the_hard_limit_allows():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1] - 1, limits[1]))
    try:
        template = Template()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    try:
        assert template.control.recv(1) == b"w"
        process = psutil.Process(template._process.pid)
        assert process.rlimit(resource.RLIMIT_NOFILE) == (limits[1], limits[1])
    finally:
        template.close()

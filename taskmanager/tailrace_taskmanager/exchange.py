"""Carry packets between the slots of one attempt, on one gRPC stream for each direction.

Invariant: a stream is always drained, so a packet never waits behind a task that is not ready for
it. Credits bound what that can pile up. A broken stream fails the attempt.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import grpc

from tailrace_core import rpc
from tailrace_core.config import Config
from tailrace_core.errors import OutageError
from tailrace_core.tls import Tls
from tailrace_operators.batch import Batch
from tailrace_operators.progress import Progress
from tailrace_proto.worker_pb2 import SlotId
from tailrace_taskmanager.elements import Credit, Pace, Packet
from tailrace_taskmanager.slot_settings import SlotSettings
from tailrace_taskmanager.wire import decode_packet, encode_packet

_SERVICE = "tailrace.Exchange"
_METHOD = "Send"
_SENDER = "tailrace-sender-bin"
# A batch brings one of each for every peer, and a small message costs as much as one that has all.
_SENT_TOGETHER = (Batch, Credit, Pace, Progress)
_TOGETHER_S = 0.005


class Exchange:
    def __init__(
        self,
        slot: SlotId,
        parallelism: int,
        settings: SlotSettings,
        deliver: Callable[[int, Packet], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        """`deliver` and `fail` are called from gRPC's threads."""
        self._slot = slot
        self._token = settings.token
        # The TaskManager's own settings: no job can turn TLS off, or choose its files.
        self._tls = Tls.of(Config(settings.config))
        self._deliver = deliver
        self._fail = fail
        self._queues: dict[int, SimpleQueue[Packet]] = {
            peer: SimpleQueue() for peer in range(parallelism) if peer != slot.subtask
        }
        self._send_now = {peer: threading.Event() for peer in self._queues}
        self._unflushed: set[int] = set()
        # gRPC ends a call once nothing refers to it or to its channel.
        self._calls: list[tuple[grpc.Channel, grpc.Future[bytes]]] = []
        self.address = ""
        if self._queues:
            self._server = rpc.sync_server(settings.token, workers=parallelism)
            handlers: Any = {_METHOD: grpc.stream_unary_rpc_method_handler(self._receive)}
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(_SERVICE, handlers)]
            )
            port = rpc.bind(self._server, settings.bind_host, 0, self._tls)
            self._server.start()
            self.address = rpc.host_port(settings.host, port)

    def connect(self, addresses: Sequence[str]) -> None:
        metadata = (*rpc.credentials(self._token), (_SENDER, self._slot.SerializeToString()))
        for peer in self._queues:
            # gRPC answers pings without the GIL, so a busy peer is not taken for a lost one.
            channel = rpc.sync_channel(addresses[peer], self._tls, pings=True)
            method: Any = channel.stream_unary(f"/{_SERVICE}/{_METHOD}")
            call = method.future(self._encode(peer), metadata=metadata)
            call.add_done_callback(self._on_broken(peer, addresses[peer]))
            self._calls.append((channel, call))

    def send(self, peer: int, packet: Packet) -> None:
        """Rows, and what goes with them, wait briefly for more. All else leaves at once."""
        may_wait = all(isinstance(element, _SENT_TOGETHER) for _, element in packet)
        self._queues[peer].put(packet)
        if may_wait:
            self._unflushed.add(peer)
        else:
            self._send_now[peer].set()

    def flush(self) -> None:
        """No more is coming for now."""
        while self._unflushed:
            self._send_now[self._unflushed.pop()].set()

    def _encode(self, peer: int) -> Iterator[bytes]:
        queue, send_now = self._queues[peer], self._send_now[peer]
        try:
            while True:
                packet = queue.get()
                send_now.wait(_TOGETHER_S)
                send_now.clear()
                while not queue.empty():
                    packet += queue.get()
                yield encode_packet(packet)
        except Exception as error:
            self._fail(error)

    def _receive(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        metadata: Any = context.invocation_metadata()
        sender, own = SlotId.FromString(dict(metadata).get(_SENDER, b"")), self._slot
        attempt = (sender.leader_epoch, sender.job_id, sender.attempt)
        if attempt != (own.leader_epoch, own.job_id, own.attempt):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This slot runs another attempt.")
        for message in messages:
            try:
                self._deliver(sender.subtask, decode_packet(message))
            except Exception as error:
                self._fail(error)
                break
        return b""

    def _on_broken(self, peer: int, address: str) -> Callable[[Any], None]:
        return lambda call: self._fail(
            OutageError(
                f"Subtask {self._slot.subtask} lost its connection to subtask {peer} at {address} "
                f"({call.code().name}). If this repeats, check that each TaskManager's "
                "taskmanager.host and taskmanager.bind-host can be reached from the others."
                f"{rpc.tls_advice(call, self._tls) if self._tls else ''}"
            )
        )

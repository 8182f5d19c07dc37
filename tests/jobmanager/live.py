"""A real JobManager on a thread of its own, and scripted TaskManagers that reach it over gRPC."""

import asyncio
import queue
import threading
from contextlib import suppress

import grpc

from tailrace_core import rpc
from tailrace_core.config import Config
from tailrace_core.storage import Storage
from tailrace_jobmanager.server import JobManager
from tailrace_proto.client_pb2 import JobRef
from tailrace_proto.client_pb2_grpc import JobsStub
from tailrace_proto.worker_pb2 import Drained, Heartbeat, Register, WorkerMessage
from tailrace_proto.worker_pb2_grpc import WorkersStub
from tests.jobmanager.model import VERSIONS, ModelSlot

TOKEN = "test-token"
DEADLINE_S = 60


class Client:
    def __init__(self, address):
        self.address = address
        self._channel = rpc.sync_channel(address)
        self.stub = JobsStub(self._channel)
        self._workers = []

    def call(self, method, request):
        metadata = rpc.credentials(TOKEN)
        return getattr(self.stub, method)(request, metadata=metadata, timeout=DEADLINE_S)

    def watch_until(self, job, condition):
        stream = self.call("Watch", JobRef(job=job))
        for status in stream:
            if condition(status):
                stream.cancel()
                return status
        raise AssertionError(f"the job ended first: {status}")

    def worker(self, name, slots=2):
        self._workers.append(ScriptedWorker(self._channel, name, slots))
        return self._workers[-1]

    def close(self):
        for worker in self._workers:
            worker.disconnect()
        self._channel.close()


class LiveJobManager(Client):
    def __init__(self, config):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = JobManager(Config({"jobmanager.rpc.port": 0, **config}), TOKEN)
        super().__init__(f"127.0.0.1:{self._run(self._server.start())}")

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(DEADLINE_S)

    def close(self):
        if self._thread.is_alive():
            self._run(self._server.stop())
            super().close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()


class ScriptedWorker:
    def __init__(self, channel, name, slots):
        self.slots = []
        self.released = []
        self.silent = False
        self.heartbeats = 0
        self.ended = threading.Event()
        self._registered = threading.Event()
        self._outgoing = queue.SimpleQueue()
        register = Register(taskmanager_id=name, host="test", pid=1, slots=slots, versions=VERSIONS)
        self._outgoing.put(WorkerMessage(register=register))
        self._stream = WorkersStub(channel).Attach(
            iter(self._outgoing.get, None), metadata=rpc.credentials(TOKEN)
        )
        threading.Thread(target=self._obey, daemon=True).start()
        assert self._registered.wait(DEADLINE_S)

    def end_input(self):
        for slot in self.slots:
            self._outgoing.put(WorkerMessage(report=slot.report(drained=Drained())))

    def disconnect(self):
        self._stream.cancel()
        self._outgoing.put(None)
        assert self.ended.wait(DEADLINE_S)

    def _obey(self):
        with suppress(grpc.RpcError):
            for command in self._stream:
                if not self.silent:
                    self._handle(command)
        self.ended.set()

    def _handle(self, command):
        match command.WhichOneof("command"):
            case "registered":
                self._registered.set()
            case "heartbeat":
                self.heartbeats += 1
                self._outgoing.put(WorkerMessage(heartbeat=Heartbeat()))
            case "release_job":
                self.released.append(command.release_job)
            case "slot":
                order = command.slot
                if order.HasField("deploy"):
                    storage = Storage(Config(dict(order.deploy.graph.config)))
                    assert not order.deploy.probe_url or storage.exists(order.deploy.probe_url)
                    self.slots.append(ModelSlot(order.slot, order.deploy, storage.write))
                slot = next(slot for slot in self.slots if slot.id == order.slot)
                for report in slot.answer(order):
                    self._outgoing.put(WorkerMessage(report=report))

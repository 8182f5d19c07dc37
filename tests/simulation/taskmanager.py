"""A TaskManager and its slots. A slot runs the real task loop; its supervisor is mostly a model.

Invariant, as in the real one: the slots are killed when the registration ends, and each `exited`
follows all else that its slot said.
"""

from pathlib import Path
from types import SimpleNamespace

from tailrace_core.errors import OutageError
from tailrace_proto.job_pb2 import Failure
from tailrace_proto.worker_pb2 import Exited, Heartbeat, Register, SlotReport, WorkerMessage
from tailrace_taskmanager import slot
from tailrace_taskmanager.failures import describe_failure
from tailrace_taskmanager.supervisor import Supervisor
from tests.simulation.concurrency import Future, Queue
from tests.simulation.kernel import Process, kernel
from tests.simulation.network import CLOSED, Stream

_RETRY_S = 0.1
_HEARTBEAT = WorkerMessage(heartbeat=Heartbeat())
_SETTINGS = SimpleNamespace(config={}, slots=2, job_dir=None, scratch_dir=Path())


class TaskManagerProcess(Process):
    """Its host starts another when it dies."""

    _obey = Supervisor._obey

    def __init__(self, world, host):
        super().__init__(world.name(host), host)
        self.world = world
        self._slots = {}
        self._jobs_with_files = set()
        self._forks = self
        self._slot_settings = lambda *_: _SETTINGS
        self.streams = self.leader = self.terms = None
        self._heard = 0.0
        self._leaving = self._dismissed = False
        world.taskmanagers[host] = self
        self.on_death.append(self._restart)
        kernel.after(0.01 * kernel.random.random(), self, self._attach)

    @property
    def slots(self):
        return [each for each in self._slots.values() if each.alive]

    def terminate(self):
        self._leaving = True
        if self.terms is None:
            self.die()
        else:
            kernel.after(0, self, self.streams[0].send, WorkerMessage(leaving=True))

    def _attach(self):
        leader = self.world.leader()
        if self._slots or leader is None or self.world.network.is_cut(self.host, leader.host):
            kernel.after(_RETRY_S * kernel.random.random(), self, self._attach)
            return
        streams = leader.connect(self, lambda command: self._receive(streams, command))
        self.streams, self.leader, self._heard = streams, leader, kernel.now
        streams[0].send(WorkerMessage(register=Register(taskmanager_id=self.name, slots=2)))
        kernel.after(self.world.config.heartbeat_interval_ms / 1000, self, self._beat, streams)

    def _beat(self, streams):
        if streams is not self.streams:
            return
        interval_s, holder = self.world.config.heartbeat_interval_ms / 1000, self.world.holder()
        if kernel.now - self._heard > 4 * interval_s or holder.host != self.leader.host:
            self._detach()
        else:
            streams[0].send(_HEARTBEAT)
            kernel.after(interval_s, self, self._beat, streams)

    def _receive(self, streams, command):
        if streams is not self.streams:
            return
        self._heard = kernel.now
        if command is CLOSED:
            self._detach()
        elif command.HasField("slot"):
            self._obey(command.slot, self.terms.leader_epoch)
        elif command.HasField("registered"):
            self.terms = command.registered
        elif command.leave:
            self._dismissed = True
            self._leave_if_free()

    def _detach(self):
        kernel.say("loses its JobManager")
        self.streams[0].close()
        self.streams = self.terms = None
        for each in self._slots.values():
            each.kill()
        if self._leaving:
            self.die()
        self._attach()

    def _report(self, report):
        if self.streams is not None:
            self.world.faults.overhear(report)
            self.streams[0].send(WorkerMessage(report=report))

    def _leave_if_free(self):
        if self._dismissed and not self._slots:
            self.die()

    def _restart(self):
        for each in self.slots:
            each.die()
        delay_s = _RETRY_S * kernel.random.random()
        kernel.after(delay_s, kernel.outside, TaskManagerProcess, self.world, self.host)


class SlotProcess(Process):
    """In place of `SupervisedSlot`, and of the link that the slot reads its commands from."""

    def __init__(self, deploy, make_settings, supervisor, report):
        self.id, self.deploy = deploy.slot, deploy.deploy
        super().__init__(f"{supervisor.host} a{self.id.attempt}.{self.id.subtask}", supervisor.host)
        self.world, self.supervisor, self._report = supervisor.world, supervisor, report
        self.ended = Future()
        self._kill_wanted = False
        self._commands = Queue(self)
        self._reports = Stream(self.world.network, self, supervisor, self._relay)
        self.world.invariants.deployed(self, supervisor.terms.leader_epoch)
        self.send(deploy)
        kernel.spawn(self, lambda: self._main(make_settings()))

    def send(self, command):
        self._commands.put(command.SerializeToString())

    def kill(self):
        self._kill_wanted = True
        kernel.after(kernel.jitter(), kernel.outside, self.die)

    def recv_bytes(self):
        return self._commands.get()

    def send_bytes(self, message):
        report = SlotReport.FromString(message)
        report.slot.CopyFrom(self.id)
        self.world.invariants.reported(self, report)
        self._reports.send(report)

    def _main(self, settings):
        real = slot._Slot(self, settings)
        try:
            real.run()
        except Exception as error:
            real.report(SlotReport(failed=describe_failure(error)))

    def _relay(self, report):
        if report is not CLOSED:
            self._report(report)
            return
        death = None if self._kill_wanted else Failure(kind=Failure.OUTAGE, message="It died.")
        self._report(SlotReport(slot=self.id, exited=Exited(failure=death)))
        self.ended.fulfil(int, ())
        self.supervisor._leave_if_free()


class Exchange:
    """In place of the gRPC streams between slots."""

    def __init__(self, slot_id, parallelism, settings, deliver, fail):
        self._process, self._deliver, self._fail = kernel.process, deliver, fail
        self._world = self._process.world
        self._streams = {}
        self.address = str(len(self._world.exchanges))
        self._world.exchanges.append(self)

    def connect(self, addresses):
        for peer, address in enumerate(addresses):
            if address != self.address:
                self._connect(peer, self._world.exchanges[int(address)])

    def send(self, peer, packet):
        self._streams[peer].send(packet)

    def flush(self):
        pass

    def reset(self):
        for stream in self._streams.values():
            stream.reset(noticed=False)
            self._lose_peer()

    def _connect(self, peer, other):
        own = self._process

        def deliver(packet):
            if packet is not CLOSED:
                other._deliver(own.id.subtask, packet)

        self._streams[peer] = Stream(self._world.network, own, other._process, deliver)
        other._process.on_death.append(self._lose_peer)
        if not other._process.alive:
            self._lose_peer()

    def _lose_peer(self):
        kernel.after(kernel.jitter(), self._process, self._fail, OutageError("A peer went away."))

"""One subtask of every step of a job, wired into tasks.

It has no sockets and no loop of its own: commands and packets go in, `step` is called, and reports
and packets come out. A slot drives one; the test harness drives several.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

from tailrace_core import user_metrics
from tailrace_operators.deferred import realise
from tailrace_operators.operator import MIN_TIME, Context, Run
from tailrace_operators.plan import Plan, Routing, Step
from tailrace_operators.producer import Producer
from tailrace_proto.worker_pb2 import (
    Deploy,
    Drained,
    Restore,
    SlotCommand,
    SlotId,
    SlotMetrics,
    SlotReport,
)
from tailrace_state.backend import StateBackend
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import group_range
from tailrace_taskmanager.contention import Contention
from tailrace_taskmanager.elements import (
    Committed,
    Credit,
    Element,
    Hold,
    Note,
    Pace,
    Packet,
    Phase,
)
from tailrace_taskmanager.failures import blamed_on
from tailrace_taskmanager.gate import Gate
from tailrace_taskmanager.meter import Meter
from tailrace_taskmanager.outlet import Outlet, peers_of
from tailrace_taskmanager.pacing import Pacing
from tailrace_taskmanager.running_step import RunningStep
from tailrace_taskmanager.snapshots import Snapshots
from tailrace_taskmanager.surroundings import Surroundings
from tailrace_taskmanager.task import GateTask, SourceTask, Task


class Dataflow:
    def __init__(self, plan: Plan, slot: SlotId, deploy: Deploy, world: Surroundings) -> None:
        """Restores the state. No user code runs before `prepare` or `open`."""
        restored = deploy.restore.manifest
        self._run = run = Run(
            run_id=deploy.run_id,
            attempt=slot.attempt,
            subtask=slot.subtask,
            parallelism=deploy.parallelism,
            key_groups=deploy.key_groups,
            config=world.config,
            scratch=world.scratch_dir,
            now_ms=world.now_ms,
            wake=world.wake,
            notify=lambda text: world.report(SlotReport(notice=text)),
            request_checkpoint=lambda: world.report(SlotReport(checkpoint_wanted=True)),
            restored_run_id=restored.run_id,
            restored_checkpoint_id=restored.checkpoint_id,
            restored_output_committed=restored.output_committed,
            allow_replay=deploy.allow_replay,
            check_only=deploy.check_only,
            job_name=deploy.graph.name,
            data_url=deploy.data_url,
            restored_data_url=deploy.restore.data_url,
        )
        self._world = world
        self._backend = StateBackend(
            world.config,
            group_range(run.subtask, run.parallelism, run.key_groups),
            run.key_groups,
            deploy.data_url,
            world.job_dir,
            world.budget_bytes,
            world.now_ms,
        )
        self._outgoing: defaultdict[int, Packet] = defaultdict(list)
        self._snapshots = Snapshots(run, self._backend, world.report, partial(self._tell_all, 0))
        self.steps = {step.id: self._restore(step, deploy.restore) for step in plan}
        self._outlets: list[Outlet] = []
        self._gates: list[Gate] = []
        self._tasks = self._wire()
        self._sources = [task for task in self._tasks if isinstance(task, SourceTask)]
        self._pacing = Pacing(self._sources, run, self._send)
        self._state_bytes = 0
        self._meter = Meter()
        self._stepped_at = time.monotonic()
        self._opened: list[RunningStep] = []
        self._drained = False

    def prepare(self) -> dict[str, bytes]:
        for step in self.steps.values():
            with blamed_on(step.step.name):
                step.operator.vet()
        prepared = {}
        for step_id, step in self.steps.items():
            with blamed_on(step.step.name):
                prepared[step_id] = step.operator.prepare()
        return prepared

    def open(self, prepared: Mapping[str, bytes]) -> None:
        for step_id, step in self.steps.items():
            if self._run.check_only and not step.operator.keyed_state:
                continue
            step.context.prepared = prepared.get(step_id, b"")
            with blamed_on(step.step.name):
                step.operator.open()
            self._opened.append(step)

    def handle(self, command: SlotCommand) -> None:
        match command.WhichOneof("command"):
            case "trigger":
                self._snapshots.begin(command.trigger, len(self._tasks))
                for source in self._sources:
                    source.trigger(command.trigger.checkpoint_id)
            case "complete":
                self._snapshots.complete(command.complete, self._opened)
            case "abort":
                self._snapshots.abort(command.abort)
            case "drain":
                for source in self._sources:
                    source.producer.drain()

    def receive(self, sender: int, packet: Packet) -> None:
        for edge, element in packet:
            if isinstance(element, Credit):
                self._outlets[edge].grant(sender, element)
            elif isinstance(element, Pace):
                self._pacing.hear(sender, element)
            elif isinstance(element, Hold):
                holding = self._snapshots.holding
                (holding.add if element.wanted else holding.discard)(sender)
            elif isinstance(element, Phase):
                source = cast(SourceTask, self._tasks[edge])
                source.producer.hear_phase(*element)
            elif isinstance(element, Note):
                cast(SourceTask, self._tasks[edge]).producer.hear_note(element.content)
            elif isinstance(element, Committed):
                self._snapshots.hear_committed(element.checkpoint_id, self._opened)
            else:
                self._gates[edge].put(edge, sender, element)

    def step(self) -> bool:
        """Give every task a turn. False: nothing more happens until something arrives."""
        self._pacing.update(self._state_bytes)
        holders = [step for step in self._opened if step.operator.holds_sources()]
        self._charge_holders(holders)
        if (hold := bool(holders)) != (self._run.subtask in self._snapshots.holding):
            self._tell_all(0, Hold(hold))
        for source in self._sources:
            while notes := source.head.context.notes:
                self._tell_all(self._tasks.index(source), Note(notes.popleft()))
        self._flush_packets()
        worked = False
        for task in self._tasks:
            if task.run_once():
                worked = True
                self._flush_packets()
                self._backend.maintain()
        if not worked:
            self._backend.maintain()
        self._snapshots.report_finished()
        self._flush_packets()
        if not self._drained and all(task.ended() for task in self._tasks):
            self._drained = True
            self._world.report(SlotReport(drained=Drained()))
        return worked

    def blocked(self) -> bool:
        return any(task.blocked() for task in self._tasks)

    def wake_at(self) -> int | None:
        times = (task.wake_at() for task in self._tasks if not task.blocked())
        return min((at for at in times if at is not None), default=None)

    def measure(self) -> SlotMetrics:
        metrics = [step.metrics() for step in self.steps.values()]
        for each in metrics:
            if self.steps[each.step_id].operator.keyed_state:
                each.state_bytes = self._backend.size_bytes(each.step_id)
        self._state_bytes = sum(step.state_bytes for step in metrics)
        self._meter.add_rates(metrics)
        return SlotMetrics(
            steps=metrics,
            counters=user_metrics.finite(user_metrics.counters),
            gauges=user_metrics.finite(user_metrics.gauges),
        )

    def close(self) -> None:
        while self._opened:
            step = self._opened.pop()
            with blamed_on(step.step.name):
                step.operator.close()
        self._backend.close()

    def _charge_holders(self, holders: Sequence[RunningStep]) -> None:
        """A step that makes the sources wait counts as busy."""
        before, self._stepped_at = self._stepped_at, time.monotonic()
        if self._snapshots.holding:
            for step in holders:
                step.busy_s += self._stepped_at - before
            for source in self._sources:
                source.head.backpressured_s += self._stepped_at - before

    def _restore(self, step: Step, restore: Restore) -> RunningStep:
        snapshots = sorted(
            (each for each in restore.manifest.snapshots if each.step_id == step.id),
            key=lambda snapshot: snapshot.subtask,
        )
        run, operator = self._run, realise(step.operator)
        state: KeyedState | None = None
        if operator.keyed_state:
            base = run.restored_checkpoint_id if run.restored_run_id == run.run_id else 0
            keyed = [each.keyed for each in snapshots]
            with blamed_on(step.name):
                state = self._backend.open(step.id, keyed, restore.data_url, base)
        # Behind a shuffle, no result that any subtask has emitted may be emitted again. Elsewhere
        # each subtask followed its own splits, and any of those may now come to this one.
        shuffled = any(edge.routing is Routing.BY_KEY for edge in step.inputs)
        watermarks = [each.watermark for each in snapshots] if step.inputs else []
        operator.context = Context(
            run,
            step.id,
            step.name,
            state,
            step.times_wanted,
            restored=[each.own_state for each in snapshots],
            watermark=(max if shuffled else min)(watermarks, default=MIN_TIME),
        )
        return RunningStep(step, operator)

    def _wire(self) -> Sequence[Task]:
        heads: list[tuple[RunningStep, Gate]] = []
        for step in self.steps.values():
            inputs = step.step.inputs
            if len(inputs) == 1 and inputs[0].routing is Routing.FORWARD:
                self.steps[inputs[0].step_id].chained.append(step)
                continue
            ports = []
            for edge in inputs:
                number = len(self._outlets)
                self._outlets.append(Outlet(number, edge, self._run, self._send))
                self.steps[edge.step_id].outlets.append((self._outlets[number], edge.aside))
                ports.append((number, peers_of(edge, self._run)))
            gate = Gate(ports, self._send)
            self._gates += [gate] * len(ports)
            heads.append((step, gate))
        snapshots, contention = self._snapshots, Contention()
        return [
            SourceTask(head, snapshots, contention, head.operator, partial(self._tell_all, number))
            if isinstance(head.operator, Producer)
            else GateTask(head, snapshots, contention, gate)
            for number, (head, gate) in enumerate(heads)
        ]

    def _send(self, subtask: int, edge: int, element: Element) -> None:
        self._outgoing[subtask].append((edge, element))

    def _tell_all(self, task_number: int, news: Committed | Hold | Note | Phase) -> None:
        for subtask in range(self._run.parallelism):
            self._send(subtask, task_number, news)

    def _flush_packets(self) -> None:
        while self._outgoing:
            subtask, packet = self._outgoing.popitem()
            if subtask == self._run.subtask:
                self.receive(subtask, packet)
            else:
                self._world.send(subtask, packet)

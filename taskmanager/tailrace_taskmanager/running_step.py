"""One operator at work, and the steps chained behind it.

Each method gives a `Work` generator, which pauses after every batch that an operator yields. That
is where a task stops when its outputs have no credit.
"""

from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from tailrace_operators.batch import Batch
from tailrace_operators.operator import MIN_TIME, Aside, Operator, Output
from tailrace_operators.plan import Routing, Step
from tailrace_operators.producer import Producer
from tailrace_operators.progress import Progress, merge_progress
from tailrace_proto.job_pb2 import SlowestSplit, StepMetrics
from tailrace_taskmanager.elements import Barrier
from tailrace_taskmanager.failures import blamed_on
from tailrace_taskmanager.key_sample import KeySample
from tailrace_taskmanager.outlet import Outlet

Work = Iterator[None]
Freeze = Callable[["RunningStep", int], None]


def _slowest_split(source: Producer) -> SlowestSplit:
    split_id, time = source.laggard or ("", MIN_TIME)
    return SlowestSplit(
        id=split_id.encode(errors="replace").decode(),
        time=time if time > MIN_TIME else None,
        still_seconds=monotonic() - source.laggard_since,
        newest_time=source.newest_time if source.newest_time > MIN_TIME else None,
    )


class RunningStep:
    def __init__(self, step: Step, operator: Operator) -> None:
        self.step = step
        self.operator = operator
        self.context = operator.context
        self.chained: list[RunningStep] = []
        self.outlets: list[tuple[Outlet, bool]] = []
        """Each with whether it takes the second output."""
        self._ports = [Progress()] * max(len(step.inputs), 1)
        self._timed_ports = [p for p, edge in enumerate(step.inputs) if edge.holds_watermark] or [0]
        self._input = Progress()
        self._announced = Progress()
        self.busy_s = 0.0
        self.backpressured_s = 0.0
        self._key_sample = KeySample()
        self._sampled = [
            edge.key if edge.routing is Routing.BY_KEY else operator.combines_by
            for edge in step.inputs
        ]

    def chain(self) -> list[RunningStep]:
        """This step and all that are chained behind it."""
        return [self, *(step for follower in self.chained for step in follower.chain())]

    def process(self, batch: Batch, port: int) -> Work:
        self.context.counters.rows_in += len(batch)
        if key := self._sampled[port]:
            self._key_sample.offer(batch.frame, key)
        return self.call(self.operator.process, batch, port)

    def call(self, method: Callable[..., Output], *arguments: Any) -> Work:
        yield from self._drive(method, *arguments)
        yield from self._announce()

    def advance(self, progress: Progress, port: int) -> Work:
        """Take in how far one input has come."""
        before, self._ports[port] = self._ports[port], progress
        if progress.caught_up and not before.caught_up:
            yield from self._drive(self.operator.catch_up, port)
        timed = merge_progress([self._ports[port] for port in self._timed_ports])
        merged = merge_progress(self._ports)._replace(watermark=timed.watermark, idle=timed.idle)
        if merged.watermark > self.context.watermark:
            self.context.watermark = merged.watermark
            yield from self._drive(self.operator.advance, merged.watermark)
        if merged._replace(watermark=self._input.watermark) != self._input:
            # Idle, caught up and ended all promise that nothing from before is still held here.
            yield from self._drive(self.operator.flush)
        if merged.ended and not self._input.ended:
            yield from self._drive(self.operator.finish)
        self._input = merged
        yield from self._announce()

    def pass_barrier(self, barrier: Barrier, freeze: Freeze) -> Work:
        yield from self.call(self.operator.flush)
        for outlet, _ in self.outlets:
            outlet.emit(barrier)
        self.context.consistent = barrier.consistent
        with blamed_on(self.step.name):
            freeze(self, barrier.checkpoint_id)
        for follower in self.chained:
            yield from follower.pass_barrier(barrier, freeze)

    def metrics(self) -> StepMetrics:
        watermark = self.context.watermark
        metrics = StepMetrics(
            step_id=self.step.id,
            watermark=watermark if watermark > MIN_TIME else None,
            busy_seconds=self.busy_s,
            backpressured_seconds=self.backpressured_s,
            hot_key=self._key_sample.commonest(),
            **vars(self.context.counters),
        )
        if isinstance(source := self.operator, Producer):
            metrics.busy_seconds += source.reading_s
            if source.newest_time > MIN_TIME or source.laggard:
                metrics.slowest_split.CopyFrom(_slowest_split(source))
        return metrics

    @property
    def ended(self) -> bool:
        return self._announced.ended

    def _drive(self, method: Callable[..., Output], *arguments: Any) -> Work:
        with blamed_on(self.step.name):
            started = monotonic()
            for output in method(*arguments):
                self.busy_s += monotonic() - started
                aside = isinstance(output, Aside)
                batch = output.batch if isinstance(output, Aside) else output
                if len(batch):
                    yield from self._emit(batch, aside)
                yield
                started = monotonic()
            self.busy_s += monotonic() - started

    def _emit(self, batch: Batch, aside: bool) -> Work:
        if not aside:
            self.context.counters.rows_out += len(batch)
        for outlet, takes_aside in self.outlets:
            if takes_aside == aside:
                started = monotonic()
                outlet.emit(batch)
                self.busy_s += monotonic() - started
        for follower in self.chained:
            if follower.step.inputs[0].aside == aside:
                yield from follower.process(batch, 0)

    def _announce(self) -> Work:
        with blamed_on(self.step.name):
            watermark = max(self.operator.output_watermark(), self._announced.watermark)
        progress = self._input._replace(watermark=watermark)
        if progress == self._announced:
            return
        self._announced = progress
        for outlet, _ in self.outlets:
            outlet.emit(progress)
        for follower in self.chained:
            yield from follower.advance(progress, 0)

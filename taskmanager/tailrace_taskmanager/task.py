"""A chain of steps and what feeds it.

Invariant: a task does one piece of work at a time, and never waits. It goes on only while its
outputs have credit, so two slots that feed each other cannot deadlock.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from tailrace_operators.batch import Batch
from tailrace_operators.operator import Output
from tailrace_operators.producer import Producer
from tailrace_operators.progress import Progress
from tailrace_taskmanager.batch_size import BatchSize
from tailrace_taskmanager.contention import Contention
from tailrace_taskmanager.elements import Barrier, Phase
from tailrace_taskmanager.gate import Gate
from tailrace_taskmanager.running_step import RunningStep, Work
from tailrace_taskmanager.snapshots import Snapshots


class Task(ABC):
    def __init__(self, head: RunningStep, snapshots: Snapshots, contention: Contention) -> None:
        self.head = head
        self._snapshots = snapshots
        self._steps = head.chain()
        self._outlets = [outlet for step in self._steps for outlet, _ in step.outlets]
        self._batch_size = BatchSize()
        self._contention = contention
        self._work: Work | None = None
        self._woke_last = False
        self._busy_s = 0.0
        """Spent in its own steps, or waiting for one of them to accept input."""
        self._refusing_since: float | None = None
        self._blocked_since: float | None = None
        self._refusers: list[RunningStep] = []

    def run_once(self) -> bool:
        """Do a little work. False: there is none until something arrives or a timer is due."""
        started = time.monotonic()
        self._charge_wait(started)
        if self.blocked():
            self._begin_wait(started)
            if self._refusing_since is None and not self._accepts_input():
                self._refusing_since = started
            return False
        if self._refusing_since is not None:
            started, self._refusing_since = self._refusing_since, None
        self._work = self._work or self._next_work()
        if self._work is None:
            return False
        try:
            next(self._work)
        except StopIteration:
            self._work = None
        ended = time.monotonic()
        self._busy_s += ended - started
        self._note_if_blocked(ended)
        return True

    def blocked(self) -> bool:
        return any(outlet.backed_up() for outlet in self._outlets) or not self._accepts_input()

    def wake_at(self) -> int | None:
        times = (step.operator.wake_at() for step in self._steps)
        return min((at for at in times if at is not None), default=None)

    def ended(self) -> bool:
        return all(step.ended for step in self._steps)

    @abstractmethod
    def _next_input(self) -> Work | None: ...

    def _note_if_blocked(self, now: float) -> None:
        """Its wait begins now, though other tasks have their turns before its next."""
        if self.blocked():
            self._begin_wait(now)

    def _begin_wait(self, now: float) -> None:
        self._blocked_since = now
        self._refusers = [step for step in self._steps if not step.operator.accepts_input()]

    def _charge_wait(self, now: float) -> None:
        """A step that refuses input is at work on something outside. The others wait for it."""
        if self._blocked_since is None:
            return
        waited_s, self._blocked_since = now - self._blocked_since, None
        for step in self._steps:
            if step in self._refusers:
                step.busy_s += waited_s
            elif step.outlets or step.chained:
                step.backpressured_s += waited_s

    def _next_work(self) -> Work | None:
        # Timers and input take turns, so that neither can starve the other.
        self._woke_last = not self._woke_last
        if self._woke_last:
            return self._next_wake() or self._next_input()
        return self._next_input() or self._next_wake()

    def _next_wake(self) -> Work | None:
        now_ms = self.head.context.run.now_ms()
        due = [s for s in self._steps if (at := s.operator.wake_at()) is not None and at <= now_ms]
        return (pause for s in due for pause in s.call(s.operator.on_wake)) if due else None

    def _pass_barrier(self, barrier: Barrier, alignment_s: float) -> Work:
        yield from self.head.pass_barrier(barrier, self._snapshots.freeze)
        self._snapshots.task_passed(barrier.checkpoint_id, alignment_s)

    def _accepts_input(self) -> bool:
        return all(step.operator.accepts_input() for step in self._steps)

    def _take_load(self) -> float:
        return max((outlet.take_load() for outlet in self._outlets), default=0.0)

    def _observe(self, batch: Batch, busy_before_s: float) -> None:
        size_bytes = int(batch.frame.estimated_size())
        # Smaller batches would only make a slot that is short of CPU need more of it.
        seconds = (self._busy_s - busy_before_s) / self._contention.slowdown()
        self._batch_size.observe(len(batch), size_bytes, seconds, self._take_load())


class GateTask(Task):
    def __init__(
        self, head: RunningStep, snapshots: Snapshots, contention: Contention, gate: Gate
    ) -> None:
        super().__init__(head, snapshots, contention)
        self._gate = gate

    def _next_input(self) -> Work | None:
        match self._gate.take(self._batch_size.rows):
            case port, Batch() as batch:
                return self._process(batch, port)
            case port, Progress() as progress:
                return self.head.advance(progress, port)
            case _, Barrier() as barrier:
                return self._pass_barrier(barrier, self._gate.alignment_s)
        return None

    def _process(self, batch: Batch, port: int) -> Work:
        busy_before_s = self._busy_s
        self._take_load()
        yield from self.head.process(batch, port)
        yield
        self._observe(batch, busy_before_s)


class SourceTask(Task):
    def __init__(
        self,
        head: RunningStep,
        snapshots: Snapshots,
        contention: Contention,
        producer: Producer,
        tell_subtasks: Callable[[Phase], None],
    ) -> None:
        super().__init__(head, snapshots, contention)
        self._tell_subtasks = tell_subtasks
        self.producer = producer
        self.held = False
        """Set while it is too far ahead of other sources. Barriers still pass."""
        self.watermarks: deque[int] = deque(maxlen=16)
        """The watermark after each of its latest batches."""
        self._barriers: deque[int] = deque()
        self._progress = Progress()

    def trigger(self, checkpoint_id: int) -> None:
        self._barriers.append(checkpoint_id)

    def _next_input(self) -> Work | None:
        # Progress first: the barrier that follows a drain must come after the last watermark.
        if self.producer.progress() != self._progress:
            self._progress = self.producer.progress()
            return self.head.advance(self._progress, 0)
        if self._barriers:
            checkpoint_id = self._barriers.popleft()
            self._tell_subtasks(Phase(checkpoint_id, self.producer.phase()))
            return self._pass_barrier(Barrier(checkpoint_id, self.producer.consistent()), 0.0)
        if self.held or self._snapshots.sources_paused:
            return None
        if self.producer.has_output(self._batch_size.rows):
            return self.head.call(self._produce)
        return None

    def _produce(self) -> Output:
        for output in self.producer.produce():
            busy_before_s = self._busy_s
            self._take_load()
            yield output
            if isinstance(output, Batch):
                self._observe(output, busy_before_s)
                self.watermarks.append(self.producer.progress().watermark)

"""The sending end of an edge: route rows to subtasks, and send them as credit allows.

Invariant: each channel keeps its order. Watermarks and barriers need no credit, but never pass
the rows before them.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tailrace_operators.batch import Batch
from tailrace_operators.operator import Run
from tailrace_operators.plan import Input, Routing
from tailrace_state.jit import kernel
from tailrace_state.keys import encode_keys, subtask_of
from tailrace_taskmanager.elements import CREDITS, Credit, Send, StreamElement


@kernel
def order_by_subtask(
    subtasks: NDArray[np.int64], parallelism: int
) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """A stable counting sort: the row numbers, and where each subtask's begin."""
    starts = np.zeros(parallelism + 1, np.int64)
    for subtask in subtasks:
        starts[subtask + 1] += 1
    for subtask in range(parallelism):
        starts[subtask + 1] += starts[subtask]
    following = starts.copy()
    order = np.empty(len(subtasks), np.uint32)
    for row in range(len(subtasks)):
        order[following[subtasks[row]]] = row
        following[subtasks[row]] += 1
    return order, starts


def peers_of(edge: Input, run: Run) -> Sequence[int]:
    """The subtasks at the other end of an edge."""
    return [run.subtask] if edge.routing is Routing.FORWARD else range(run.parallelism)


@dataclass
class _Channel:
    waiting: deque[StreamElement] = field(default_factory=deque)
    credits: int = CREDITS
    batch_rows: int = 1
    new_rows: int = 0


class Outlet:
    def __init__(self, number: int, edge: Input, run: Run, send: Send) -> None:
        self._number = number
        self._edge = edge
        self._run = run
        self._send = send
        self._channels = {subtask: _Channel() for subtask in peers_of(edge, run)}

    def backed_up(self) -> bool:
        return any(channel.waiting for channel in self._channels.values())

    def emit(self, element: StreamElement) -> None:
        for subtask, part in self._route(element):
            channel = self._channels[subtask]
            channel.waiting.append(part)
            if isinstance(part, Batch):
                channel.new_rows += len(part)
            self._pump(subtask)

    def take_load(self) -> float:
        """How many batches of the size wanted the busiest channel has got since the last call."""
        load = max(channel.new_rows / channel.batch_rows for channel in self._channels.values())
        for channel in self._channels.values():
            channel.new_rows = 0
        return load

    def grant(self, subtask: int, credit: Credit) -> None:
        channel = self._channels[subtask]
        channel.credits += credit.batches
        channel.batch_rows = credit.batch_rows
        self._pump(subtask)

    def _route(self, element: StreamElement) -> Iterator[tuple[int, StreamElement]]:
        if self._edge.routing is Routing.SINGLE and isinstance(element, Batch):
            yield 0, element
            return
        shuffled = self._edge.routing is Routing.BY_KEY and len(self._channels) > 1
        if not (shuffled and isinstance(element, Batch)):
            yield from ((subtask, element) for subtask in self._channels)
            return
        key_groups, parallelism = self._run.key_groups, self._run.parallelism
        groups = encode_keys(element.frame, self._edge.key, key_groups).groups
        subtasks = subtask_of(groups, key_groups, parallelism).astype(np.int64, copy=False)
        order, starts = order_by_subtask(subtasks, parallelism)
        receivers = np.flatnonzero(np.diff(starts)).tolist()
        ordered = element.take(order) if len(receivers) > 1 else element
        for subtask in receivers:
            start = int(starts[subtask])
            yield subtask, ordered.slice(start, int(starts[subtask + 1]) - start)

    def _pump(self, subtask: int) -> None:
        channel = self._channels[subtask]
        while channel.waiting:
            element = channel.waiting[0]
            if isinstance(element, Batch):
                if not channel.credits:
                    return
                channel.credits -= 1
                # Cut as late as possible, to the size that the receiver last asked for, and with
                # slack, so that an uneven shuffle leaves no slivers.
                if len(element) > channel.batch_rows * 3 // 2:
                    rest = len(element) - channel.batch_rows
                    channel.waiting[0] = element.slice(channel.batch_rows, rest)
                    self._send(subtask, self._number, element.slice(0, channel.batch_rows))
                    continue
            self._send(subtask, self._number, channel.waiting.popleft())

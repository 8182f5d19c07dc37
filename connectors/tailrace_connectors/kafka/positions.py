"""Name partitions, and say where reading starts, stands and ends in each."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from tailrace_core.errors import JobBuildError, RestoreError
from tailrace_operators.event_time import epoch_ms
from tailrace_operators.source import Split


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}-{self.number}"

    @classmethod
    def of(cls, split_id: str) -> Partition:
        topic, _, number = split_id.rpartition("-")
        return cls(topic, int(number))


class Landmark(NamedTuple):
    """The end of a message that was read, by which a broker can tell whether it has lost that."""

    offset: int
    leader_epoch: int


class Position(msgspec.Struct, frozen=True):
    """Part of the stored format."""

    topic_id: str
    first: int
    offset: int
    """Of the next message to read."""
    end: int | None
    landmark: Landmark | None = None
    """Of the last message. `offset` may be further on, past markers that have another epoch."""

    @classmethod
    def of(cls, stored: Any) -> Position:
        return msgspec.convert(stored, cls)

    @property
    def finished(self) -> bool:
        return self.end is not None and self.offset >= self.end

    def stored(self) -> Any:
        return msgspec.to_builtins(self)

    def split(self, partition: Partition) -> Split:
        if self.end is None:
            return Split(str(partition), self.stored())
        size = max(self.end - self.first, 0)
        return Split(str(partition), self.stored(), size, self.offset - self.first, self.finished)


Bound = str | int | dict[Partition, int]
"""A word, a time in epoch milliseconds, or offsets."""


def check_bound(name: str, bound: Any, words: Sequence[str], topics: Sequence[str]) -> Bound:
    if isinstance(bound, str) and bound in words:
        return bound
    if isinstance(bound, datetime):
        return max(epoch_ms(bound), 0)
    if isinstance(bound, Mapping):
        places: list[Any] = [key if isinstance(key, tuple) else (*topics, key) for key in bound]
        valid = all(len(p) == 2 and p[0] in topics and isinstance(p[1], int) for p in places)
        if valid and all(isinstance(offset, int) and offset >= 0 for offset in bound.values()):
            return {Partition(*p): offset for p, offset in zip(places, bound.values(), strict=True)}
    raise JobBuildError(
        f"{name}={bound!r} must be {', '.join(map(repr, words))}, a datetime, or offsets as "
        "{partition: offset}, which for several topics is {(topic, partition): offset}."
    )


def out_of_range(partition: Partition, offset: int, first: int, high: int) -> RestoreError:
    if offset < first:
        return RestoreError(
            f"{partition} must be read from offset {offset}, but now starts at {first}: the "
            "messages in between were deleted before they were read. Raise the topic's retention, "
            'and run with --fresh and start="earliest" to go on without them.'
        )
    return RestoreError(
        f"{partition} must be read from offset {offset}, but its log ends at {high} or was cut "
        "short before that offset. Correct start=, or run with --fresh if the topic lost data."
    )


def cut_short(partition: Partition, offset: int) -> RestoreError:
    return RestoreError(
        f"{partition} has lost messages before offset {offset} that the job has read, as after an "
        "unclean leader election, so going on would skip those that took their place. Restore a "
        "savepoint from before the loss with -s, or run with --fresh and choose with start=."
    )


def replaced(topic: str) -> RestoreError:
    return RestoreError(
        f"The topic {topic} was deleted, or is another topic than the one whose offsets the job "
        "holds. Run with --fresh to read it anew."
    )

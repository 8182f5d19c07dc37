"""The contract of a source: splits that can be read again from a saved position."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailrace_core.config import Config

if TYPE_CHECKING:
    from tailrace_operators.cdc.events import CapturedTable
    from tailrace_operators.operator import Context
    from tailrace_operators.sink import Sink

REJECTS_SCHEMA = pl.Schema(
    {"source": pl.String(), "line": pl.Int64(), "raw": pl.String(), "reason": pl.String()}
)


@dataclass(frozen=True)
class Split:
    """A part of the input that one reader takes in order, with a watermark of its own."""

    id: str
    position: Any = None
    """Where reading goes on. Checkpointed, so only what MessagePack holds; tuples become lists."""
    size: int = 1
    """The work in it, in any one unit: for balancing, and for the progress bar."""
    read: int = 0
    """How much of `size` is behind `position`."""
    finished: bool = False
    phase: int = 0
    """Its rows reach every step after all rows of the source's splits of lower phases."""


@dataclass(frozen=True)
class Origin:
    """Where a row came from."""

    source: str
    line: int | None
    raw: str


@dataclass(frozen=True)
class Chunk:
    """Rows of a split, and the position from which the rest can be read."""

    rows: pl.DataFrame
    """Exactly the source's schema. May be empty."""
    position: Any
    """The position after these rows. Not changed afterwards."""
    finished: bool = False
    read: int = 0
    """The new `Split.read`."""
    rejects: pl.DataFrame | None = None
    """Unreadable rows, as `REJECTS_SCHEMA`, if the source has `rejects`; else raise DataError."""
    changes: NDArray[np.int8] | None = None
    """`Change` values, if the source is updating."""
    origins: Callable[[Sequence[int]], Sequence[Origin]] | None = None
    """Locates rows by index, should their event time be unreadable. Valid until the next read."""
    consistent: bool = True
    """False while the rows so far add up to no state that the source ever had, as in the middle
    of a transaction. Checkpoints go on, but atomic sinks show nothing until it is true again."""


class SplitReader(ABC):
    """Called from one thread, which is not the slot's own, so it may wait for I/O."""

    @abstractmethod
    def read(self, max_rows: int) -> Chunk | None:
        """The next rows, about `max_rows` at most; None if there are none for now."""

    def caught_up(self) -> bool:
        """Asked when `read` gave None. False if rows may exist unseen: the split must not idle."""
        return True

    def reached(self, latest_time: int) -> int:
        """Asked after each chunk, given its latest event time: how far the split has come.

        A reader that merges several inputs answers for the one that is furthest behind.
        """
        return latest_time

    def checkpointed(self, latest: Any, oldest: Any) -> None:  # noqa: B027
        """The positions in the newest checkpoint, and in the oldest retained (None: unknown)."""

    def close(self) -> None:  # noqa: B027
        """Release resources. The split may be opened again later."""


class Source(ABC):
    """Built by the user's script and pickled; it holds no connection until `open`."""

    bounded = True
    updating = False
    rejects: Sink | None = None
    discover_every_ms: int | None = None
    """How often each subtask of an unbounded source calls `discover`."""
    longest_rest_ms = 50
    """While readers have nothing, the rests before they are asked again grow to this."""
    starts_consistent = True
    """What `Chunk.consistent` is taken to be for an unfinished split, until it gives a chunk."""
    events_of: CapturedTable | None = None
    """If set by `resolve`, chunks are this table's packed events, and are applied by its key."""
    context: Context
    """The step's place in the run. Set in each slot, before `splits` and `open`."""

    @abstractmethod
    def resolve(self, config: Config) -> pl.Schema:
        """Called once as the job is built: check the arguments and give the rows' schema."""

    def then(self, second: Source) -> Source:
        """All rows of this source, which must end, and after them those of `second`."""
        from tailrace_operators.sequence import SourceSequence

        return SourceSequence(self, second)

    def part_of(self, split: Split) -> Source:
        """The source whose settings apply to `split`, where this one is made of several."""
        return self

    def location(self) -> str:
        """Where it points, with no secret. A job does not resume once this has changed."""
        return type(self).__name__

    def vet(self) -> None:  # noqa: B027
        """Before a start from nothing, while no step has changed anything: refuse to start."""

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        """All splits, once an attempt. `known` were restored: keep those that still apply."""
        return known or [Split("all")]

    def discover(self, config: Config) -> Sequence[Split]:
        """The splits that exist now. Those whose ids are new begin to be read."""
        return ()

    def discovered_at(self, wanted: float) -> float:
        """When, on the monotonic clock, the splits that `discover` will give were looked up.

        The watermark waits for a look that began after its rows were read. A source that looks in
        the background should do so again soon, if its last look began before `wanted`.
        """
        return time.monotonic()

    def hear_note(self, note: bytes) -> None:  # noqa: B027
        """One of the `context.notes` of a subtask. Called from the slot's own thread."""

    def begin_phase(self, phase: int) -> None:  # noqa: B027
        """Every subtask has finished the splits of lower phases."""

    @abstractmethod
    def open(self, split: Split, config: Config) -> SplitReader:
        """A reader that goes on from `split.position`."""

    def rest(self, seconds: float, woken: threading.Event) -> bool:
        """No reader has rows. Wait, but return True as soon as one is known to have some."""
        return woken.wait(seconds)

    def checkpointed(self, positions: Mapping[str, Any]) -> Future[None] | None:
        """Where this subtask's splits, finished ones too, stand in the newest checkpoint.

        Every sink has committed it. Reading goes on beside any work that this returns.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release what this subtask's readers shared."""

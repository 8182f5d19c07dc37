"""The contract of a sink: stage at the barrier, commit once the checkpoint exists.

Invariant: staged output is durable but invisible, and a commit can be redone, from any process,
with the same effect as doing it once.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, Self, final

import polars as pl

from tailrace_core.config import Config
from tailrace_core.errors import TailraceError
from tailrace_operators.batch import Batch

if TYPE_CHECKING:
    from tailrace_operators.spool import Spool
    from tailrace_operators.staged_rows import StagedRows

SinkMode = Literal["error", "append", "overwrite"]


class Contents(Enum):
    """Who wrote the rows that a target holds."""

    NOTHING = auto()
    OUTPUT = auto()
    """Tailrace sinks wrote them all."""
    FOREIGN = auto()
    """Something else wrote or changed some."""


@dataclass(frozen=True)
class SinkContext:
    """What a sink is told of the job and of its own subtask."""

    run_id: str
    """Hexadecimal."""
    step_id: str
    attempt: int
    """Higher than in any earlier attempt of this run."""
    subtask: int
    schema: pl.Schema
    config: Config
    job_name: str = ""
    check_only: bool = False
    """The job is only being tried: change nothing."""
    shared: dict[str, Any] = field(default_factory=dict)
    """The same for all sinks of one transaction scope: a place for their connection."""
    spool: Spool | None = None


class SinkWriter(ABC):
    """One subtask's output. Called from one thread, which is not the slot's own."""

    @abstractmethod
    def write(self, batch: Batch) -> None:
        """Take `batch.frame`, and keep it out of sight until it is committed."""

    @abstractmethod
    def stage(self, checkpoint_id: int) -> Any:
        """Make all rows since the last call durable, and describe them for `Sink.commit`.

        The description is checkpointed, so only what MessagePack holds. None: nothing to commit.
        """

    def held(self, checkpoint_id: int) -> Any:
        """Asked after `stage`: describe durable rows that it left for a later call to describe.

        `Sink.commit` gets this only if the job is restored from this very checkpoint.
        """
        return None

    def release(self) -> None:  # noqa: B027
        """The next `stage` must leave no rows for later."""

    def close(self) -> None:  # noqa: B027
        """Release resources."""


class Sink(ABC):
    """Every subtask stages and commits its own rows. For a transaction, see `AtomicSink`.

    A sink that is at least once writes in `write`, flushes in `stage` and has no `commit`.
    It is built by the user's script and pickled, so it holds no connection until it runs.
    """

    mode: SinkMode = "error"
    """What to do about another run's output in the target."""
    retracts = False
    """Whether it can take an updating stream."""
    updating = False
    """Whether it was given one. Set as the job is built."""
    declared_types: Mapping[str, Mapping[str, str]] = {}
    """For a stream straight from a database: by SQL dialect, the types that its columns have."""

    def resolve(self, schema: pl.Schema, config: Config) -> None:  # noqa: B027
        """Called once as the job is built: refuse a schema that it cannot write."""

    def location(self) -> str:
        """Where it points, with no secret. A job does not resume once this has changed."""
        return type(self).__name__

    def prepare(self, context: SinkContext) -> None:  # noqa: B027
        """Once an attempt, in one slot, before all else: check the target, or create it."""

    @abstractmethod
    def open(self, context: SinkContext) -> SinkWriter:
        """The writer of one subtask."""

    def commit(self, staged: Any, context: SinkContext) -> None:
        """Make staged output visible. It may come from an earlier run or another location."""
        raise TailraceError(f"{type(self).__name__} staged output, so it needs a commit method.")

    def markers(self, context: SinkContext) -> Mapping[str, int]:
        """The last checkpoint that each writer committed to the target.

        A writer's name is its run id, which "/" and more may follow.
        """
        return {}

    def contents(self, context: SinkContext) -> Contents:
        """Asked when a run takes the target over, and `mode` is not "append"."""
        return Contents.OUTPUT if self.markers(context) else Contents.NOTHING

    def remove_runs(self, run_ids: Collection[str], context: SinkContext) -> None:
        """For `mode="overwrite"`: remove these runs' output and markers, and nothing else."""
        raise TailraceError(f'{type(self).__name__} needs remove_runs for mode="overwrite".')

    def discard_staged(self, keep: Sequence[Any], context: SinkContext) -> None:  # noqa: B027
        """Remove what this step staged in earlier attempts of this run, other than `keep`."""

    def close(self, context: SinkContext) -> None:  # noqa: B027
        """Release resources. A killed slot never gets here."""


@dataclass(frozen=True)
class Commit:
    """All that one sink has due."""

    writer: str
    """The name of the marker: "<run id>/<step id>"."""
    previous: int
    """What the marker must be now; 0 for absent."""
    checkpoint_id: int
    """What the marker becomes."""
    rows: StagedRows
    exclusive: bool
    """Whether the target should hold only this stream's rows, so that no new key is there yet."""
    context: SinkContext


class AtomicSink(Sink):
    """A target with transactions. Tailrace stages the rows, and one slot applies them.

    It is given only output that ends at a state which its sources really had. Calls come from one
    thread at a time, except for `check`.
    """

    @abstractmethod
    def markers(self, context: SinkContext) -> Mapping[str, int]:
        """Each `Commit.writer` in the target, with its marker."""

    def marker(self, writer: str, context: SinkContext) -> int:
        """One marker, or 0. Asked after every `apply`."""
        return self.markers(context).get(writer, 0)

    @abstractmethod
    def apply(self, commit: Commit) -> None:
        """In one transaction, write the rows and set the marker, if it is `commit.previous`.

        If it is not, change nothing and return: another process got there first.
        """

    def check(self, batch: Batch) -> None:
        """Raise DataError for a row that can never be written. Called on the staging thread.

        Such a row is then in no checkpoint, so a job that is changed to avoid it can resume.
        """

    def transaction_scope(self) -> Hashable | None:
        """A job's sinks of one class and scope are one step, and are committed together."""
        return None

    @classmethod
    def apply_together(cls, commits: Sequence[tuple[Self, Commit]]) -> None:
        """`apply` for those sinks of one scope that have rows: for all of them or for none."""
        ((sink, commit),) = commits
        sink.apply(commit)

    @classmethod
    def remove_together(cls, removals: Sequence[tuple[Self, Collection[str], SinkContext]]) -> None:
        """`remove_runs` for sinks of one scope."""
        for sink, run_ids, context in removals:
            sink.remove_runs(run_ids, context)

    @final
    def open(self, context: SinkContext) -> SinkWriter:
        """Tailrace's own writer, which stages the rows. Leave it as it is."""
        assert context.spool is not None
        return _SpoolWriter(self, context.spool)


class _SpoolWriter(SinkWriter):
    def __init__(self, sink: AtomicSink, spool: Spool) -> None:
        self._sink = sink
        self._spool = spool
        self._target = sink.location()

    def write(self, batch: Batch) -> None:
        self._sink.check(batch)
        self._spool.add(self._target, batch)

    def stage(self, checkpoint_id: int) -> Any:
        return self._spool.cut(self._target) or None

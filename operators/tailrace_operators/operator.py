"""The contract between an operator and the task that runs it.

An operator is built by the API, pickled, and opened once in each slot. One thread makes every
call. Calls that produce rows are generators: the task stops resuming one while its outputs have no
credit, so output of any size is yielded in bounded pieces.

Invariant: state may be evicted at any `yield` and between calls, so no table row number or column
is held across either. A barrier never falls inside a call.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from tailrace_core.config import Config
from tailrace_operators.batch import Batch

if TYPE_CHECKING:
    from tailrace_state.keyed_state import KeyedState

MIN_TIME = -(2**63)
"""The watermark before any is known."""
MAX_TIME = 2**63 - 1
"""The last watermark. Arithmetic on either end must not wrap."""
OUTPUT_ROWS = 65_536
"""About the most rows that an operator should yield at once."""
PAUSE = Batch(pl.DataFrame())
"""Yielded in long work that has no output, so that other tasks and eviction get their turn."""


@dataclass(frozen=True, slots=True)
class Aside:
    """Rows for a step's second output: late rows, or a source's rejects."""

    batch: Batch


Output = Iterable[Batch | Aside]


@dataclass
class Counters:
    rows_in: int = 0
    rows_out: int = 0
    late_rows: int = 0
    rejected_rows: int = 0
    input_size: int = 0
    input_read: int = 0
    gauges: dict[str, float] = field(default_factory=dict)
    """Figures for `status`, such as "lag_bytes". Any thread may replace it, but none changes it."""


@dataclass(frozen=True)
class Run:
    """What all steps of one subtask share."""

    run_id: str
    attempt: int
    subtask: int
    parallelism: int
    key_groups: int
    config: Config
    scratch: Path
    """A local folder that is removed when the slot ends."""
    now_ms: Callable[[], int]
    """The wall clock. Operators read no other, so that a test can set it."""
    wake: Callable[[], None]
    """From any thread: have the task look at `wake_at` and `accepts_input` again."""
    notify: Callable[[str], None]
    """Tell the user something."""
    request_checkpoint: Callable[[], None]
    """Ask for the next checkpoint now rather than at its interval."""
    restored_run_id: str = ""
    restored_checkpoint_id: int = 0
    restored_output_committed: bool = False
    allow_replay: bool = False
    check_only: bool = False
    job_name: str = ""
    data_url: str = ""
    """The folder of this run's stored files. Empty for the memory backend."""
    restored_data_url: str = ""


@dataclass
class Context:
    """One step's place in a run."""

    run: Run
    step_id: str
    step_name: str
    keyed: KeyedState | None
    times_wanted: bool = True
    """False if no later step can look at event times."""
    restored: Sequence[bytes] = ()
    """What `snapshot` returned in every subtask of the restored checkpoint, by subtask.

    A source or sink has it only in `prepare`.
    """
    prepared: bytes = b""
    """What `prepare` returned."""
    watermark: int = MIN_TIME
    """No more rows at or before this time are expected. Checkpointed; never goes back."""
    consistent: bool = True
    """In `snapshot`: whether every source before this step was at a state that it really had."""
    release_output: bool = False
    """In `snapshot`: whether this is a savepoint, or the attempt's last checkpoint."""
    output_held_back: bool = False
    """Set by `snapshot`: this checkpoint will leave some of the step's output uncommitted."""
    counters: Counters = field(default_factory=Counters)
    notes: deque[bytes] = field(default_factory=deque)
    """What a source has to tell all its subtasks. Any thread may append, and then `run.wake`."""
    next_late_notice: float = 0.0

    @property
    def state(self) -> KeyedState:
        """This step's tables and buffers, restored. Only for a step with `keyed_state`."""
        assert self.keyed is not None
        return self.keyed


class Operator:
    """Every method is optional. The task drops empty batches, and passes none in."""

    keyed_state = False
    """Whether it uses `context.state`."""

    aside_wanted = False
    """Whether any step takes its second output."""

    combines_by: Sequence[str] = ()
    """The key by which it merges rows ahead of a shuffle. Sampled, to find a hot one."""

    context: Context
    """Set before `prepare` and `open`."""

    def vet(self) -> None:
        """In subtask 0, before any step's `prepare`, which may destroy things: refuse to start."""

    def prepare(self) -> bytes:
        """Work done once an attempt, in subtask 0, before any subtask opens."""
        return b""

    def open(self) -> None:
        """Declare tables and take up restored state."""

    def process(self, batch: Batch, port: int) -> Output:
        """Take rows from the input numbered `port`."""
        return (batch,)

    def advance(self, watermark: int) -> Output:
        """`context.watermark` has risen to `watermark`, the lowest of the inputs that have time."""
        return ()

    def output_watermark(self) -> int:
        """Promise that no later output has a time at or before this. Asked after every call."""
        return self.context.watermark

    def catch_up(self, port: int) -> Output:
        """Once an attempt: this input has delivered all that its sources held when they began."""
        return ()

    def accepts_input(self) -> bool:
        """False suspends the whole task, so it must turn true by itself and call `run.wake`.

        To wait inside a call, turn it false and yield an empty batch.
        """
        return True

    def holds_sources(self) -> bool:
        """True makes the job's sources wait, while barriers pass. It must turn false by itself."""
        return False

    def wake_at(self) -> int | None:
        """The wall-clock time, in milliseconds, at which `on_wake` is due."""
        return None

    def on_wake(self) -> Output:
        return ()

    def flush(self) -> Output:
        """Before a barrier, and before `finish`: emit what is held outside checkpointed state."""
        return ()

    def finish(self) -> Output:
        """All inputs have ended, and the last watermark has passed. Barriers still follow."""
        return ()

    def snapshot(self, checkpoint_id: int) -> bytes | Future[bytes]:
        """Freeze the small state that no key owns. The task snapshots `context.state` itself."""
        return b""

    def commit(self, checkpoint_id: int) -> Future[None] | None:
        """This checkpoint exists. May come while a generator of this operator is suspended.

        A source hears of it only once every other step of every slot has committed.
        """
        return None

    def close(self) -> None:
        """Release resources. A killed slot never gets here."""

"""What outlives a JobManager of the job with one name: its run, and the pointer to its checkpoints.

Invariant: a checkpoint exists exactly when the stored record lists it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The savepoint or foreign checkpoint that a run was started from."""

    url: str
    run_id: str
    checkpoint_id: int
    drop_unclaimed_state: bool
    allow_replay: bool

    def is_same(self, other: Origin | None) -> bool:
        """By content, since a savepoint can be moved."""
        return other is not None and (
            (other.run_id, other.checkpoint_id) == (self.run_id, self.checkpoint_id)
        )


@dataclass(frozen=True)
class JobRecord:
    """Part of the stored format."""

    run_id: str
    writer: str
    """The id of the job that wrote it, so that two jobs never write equal records."""
    reserved_attempt: int = 0
    reserved_checkpoint: int = 0
    """No higher attempt number or checkpoint id has been used in this run."""
    retained: tuple[int, ...] = ()
    """Oldest first."""
    committed: int = 0
    """Sinks are known to have committed all up to this checkpoint."""
    origin: Origin | None = None
    in_memory: bool = False
    """The newest checkpoint is only in the writer's memory, so nothing stored may be resumed."""
    drained: bool = False
    """The newest checkpoint is past the last watermark: the job may only end."""
    finished: bool = False
    discarded_runs: tuple[str, ...] = ()
    """Earlier runs whose folders are yet to be deleted."""
    rescaled_to: int = 0
    """The parallelism that the writer was given while it ran; 0 if none."""

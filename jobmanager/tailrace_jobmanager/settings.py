"""Turn a job's config into the plain values that the state machines use."""

from dataclasses import dataclass

from tailrace_core import options
from tailrace_core.config import Config


@dataclass(frozen=True)
class CheckpointSettings:
    backend: str
    interval_ms: int
    timeout_ms: int
    min_pause_ms: int
    tolerable_failures: int | None
    retained: int
    retain_on_cancel: bool
    memory_max_bytes: int

    @property
    def in_memory(self) -> bool:
        return self.backend == "memory"

    @classmethod
    def of(cls, config: Config) -> CheckpointSettings:
        return cls(
            config.backend,
            config[options.CHECKPOINT_INTERVAL],
            config[options.CHECKPOINT_TIMEOUT],
            config[options.CHECKPOINT_MIN_PAUSE],
            config[options.TOLERABLE_FAILED_CHECKPOINTS],
            config[options.NUM_RETAINED],
            config[options.RETAIN_ON_CANCEL],
            config[options.MEMORY_MAX_SIZE],
        )

"""What `tailrace run` was given, for the job's script to find.

Invariant: a script that is run by plain Python gets the same defaults as one run with no flags.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tailrace.client.address import ADDRESS_VARIABLE, CONFIG_VARIABLE, checked_address
from tailrace_core import options
from tailrace_core.config import Config

if TYPE_CHECKING:
    from tailrace_proto.job_pb2 import JobGraph, Requirements


@dataclass(frozen=True)
class LaunchOptions:
    address: str | None = None
    """The JobManager's. None: that which high availability elects, or else run embedded."""
    detached: bool = False
    fresh: bool = False
    restore_from: str | None = None
    drop_unclaimed_state: bool = False
    allow_replay: bool = False
    check_only: bool = False
    file_config: Config = field(default_factory=Config)
    """Weaker than the job's code."""
    command_config: Config = field(default_factory=Config)
    """Stronger than the job's code. Includes -p."""
    requirements: Requirements | None = None
    instead_of_running: Callable[[JobGraph], None] | None = None
    """Gets the script's first job, and the script ends there."""


@dataclass
class Launch:
    options: LaunchOptions
    jobs_submitted: int = 0


_current: Launch | None = None
_keys_named_as_ignored: set[str] = set()


def current_options() -> LaunchOptions:
    if _current:
        return _current.options
    return LaunchOptions(
        address=checked_address(os.environ.get(ADDRESS_VARIABLE) or None),
        file_config=file_config(os.environ.get(CONFIG_VARIABLE)),
    )


def file_config(path: str | None) -> Config:
    return with_absolute_folders(Config.from_file(path)) if path else Config()


@contextmanager
def launching(given: LaunchOptions) -> Iterator[Launch]:
    global _current
    _current = Launch(given)
    try:
        yield _current
    finally:
        _current = None


def with_absolute_folders(config: Config) -> Config:
    """A relative folder means one under this process's working directory, wherever it is used."""
    from tailrace_core.storage import absolute_url

    folders = (
        options.CHECKPOINTS_DIR,
        options.SAVEPOINTS_DIR,
        options.JOBMANAGER_DIR,
        options.ROCKSDB_LOCAL_DIR,
        options.TMP_DIR,
        options.HA_STORAGE_DIR,
    )
    absolute = {option.key: absolute_url(path) for option in folders if (path := config[option])}
    return config.merged(Config(absolute))


def name_ignored_keys(config: Config) -> None:
    if keys := sorted(set(config.ignored) - _keys_named_as_ignored):
        _keys_named_as_ignored.update(keys)
        print(f"These settings have no effect in Tailrace: {', '.join(keys)}", file=sys.stderr)


def count_submission() -> None:
    if _current:
        _current.jobs_submitted += 1

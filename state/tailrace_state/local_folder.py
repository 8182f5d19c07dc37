"""A subtask's folder on the local disk: working files, and hard links to what it has uploaded.

The links outlive the slot, so that a restore on the same machine downloads nothing. A folder is
locked for as long as its owner lives.

Invariant: nothing is removed from the folder of a living owner but by that owner.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tailrace_state.folder_lock import locked

_PREFIX = "state-"


class LocalFolder:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self._parent = parent
        # Held so that no one takes a folder for abandoned between its making and its locking.
        with locked(parent):
            own = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            self._lock = os.open(own, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.work, self._copies = own / "work", own / "copies"
        self.work.mkdir()
        self._copies.mkdir()
        self._others = list(parent.glob(f"{_PREFIX}*"))
        for folder in self._abandoned():
            shutil.rmtree(folder / "work", ignore_errors=True)

    def copies_of(self, name: str) -> list[Path]:
        """Where an earlier attempt may have left this stored file."""
        return [folder / "copies" / name for folder in self._others]

    def keep_copy(self, path: Path, name: str) -> None:
        # A copy only saves a download, so a disk that has no hard links does without.
        with suppress(OSError):
            os.link(path, self._copies / name)

    def drop_uploads_of(self, checkpoint_id: int) -> None:
        for copy in self._copies.glob(f"{checkpoint_id}-*"):
            copy.unlink(missing_ok=True)

    def prune(self, needed: Collection[str], completed_id: int) -> None:
        """A checkpoint of this attempt is complete, so no subtask is still restoring."""
        for copy in self._copies.iterdir():
            # The next checkpoint may already be uploading.
            if copy.name not in needed and not copy.name.startswith(f"{completed_id + 1}-"):
                copy.unlink(missing_ok=True)
        for folder in self._abandoned():
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        os.close(self._lock)

    def _abandoned(self) -> list[Path]:
        abandoned = []
        with locked(self._parent):
            for folder in self._parent.glob(f"{_PREFIX}*"):
                with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    abandoned.append(folder)
        return abandoned

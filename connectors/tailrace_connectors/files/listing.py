"""Find the files that a source's paths name.

Invariant: each file is listed once, and a hidden one only if a path names it outright.
"""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tailrace_core.storage import FileInfo, Storage, absolute_url, local_path, parent_url

_WILDCARD = re.compile(r"[*?[]")
_FIRST_FILES = 1000
_DRAFT_ENDINGS = (
    *(".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress"),
    *("._copying_", "~"),
)


@dataclass(frozen=True)
class InputFile:
    info: FileInfo
    below: str
    """Its path below the folder that the user named."""


@dataclass(frozen=True)
class SourcePath:
    url: str
    pattern: str
    """`url` as a glob, in case nothing has that very name."""
    root: str
    """The folder before the first wildcard, or all of `url`."""

    @staticmethod
    def of(path: str) -> SourcePath:
        url, here = absolute_url(path), os.getcwd()
        # The name of the working folder is no part of a glob, whatever characters it has.
        is_relative = local_path(url) is not None and not os.path.isabs(path)
        literal = len(os.path.commonpath([url, here])) if is_relative else 0
        wildcard = _WILDCARD.search(url, literal)
        root = url if wildcard is None else parent_url(url[: wildcard.start()] + "_")
        return SourcePath(url, glob.escape(url[:literal]) + url[literal:], root)

    def files(self, storage: Storage) -> list[InputFile]:
        found: list[InputFile] = []
        self.visit(storage, lambda file, below: found.append(InputFile(file, below)))
        return sorted(each_once([found]), key=lambda file: _natural(file.info.url))

    def first_files(self, storage: Storage) -> list[InputFile]:
        """Enough to sample, however many there are. No drafts."""
        found: list[InputFile] = []

        def keep_first() -> None:
            found[:] = sorted(each_once([found]), key=lambda file: file.info.url)[:_FIRST_FILES]

        def take(file: FileInfo, below: str) -> None:
            if not is_draft(below):
                found.append(InputFile(file, below))
                if len(found) >= 8 * _FIRST_FILES:
                    keep_first()

        self.visit(storage, take)
        keep_first()
        return found

    def visit(self, storage: Storage, take: Callable[[FileInfo, str], None]) -> None:
        """Give `take` each file with its `InputFile.below`, in any order and perhaps twice."""
        try:
            named = storage.info(self.url)
        except FileNotFoundError:
            named = None
        root = self.root if named is None else self.url
        marks = [mark for mark in ("/.", "/_") if mark not in self.url[len(root) :]]
        hidden = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        pattern = self.pattern.rpartition("/")[2]

        def take_shown(file: FileInfo) -> None:
            below = file.url[len(root) :].lstrip("/")
            if not hidden.search(f"/{below}"):
                take(file, below)

        def take_match(match: FileInfo) -> None:
            if match.is_dir:
                storage.visit(match.url, take_shown, recursive=True)
            else:
                take_shown(match)

        def take_if_matching(entry: FileInfo) -> None:
            if fnmatchcase(entry.name, pattern):
                take_match(entry)

        if named is not None and not named.is_dir:
            take(named, named.name)
        elif named is not None:
            take_match(named)
        elif parent_url(self.url) == self.root and pattern != "**":
            storage.visit(self.root, take_if_matching)
        else:
            for match in storage.glob(self.pattern):
                take_match(match)


def is_draft(name: str) -> bool:
    """Whether it is named as programs name a file that they will rename once it is written."""
    return name.lower().endswith(_DRAFT_ENDINGS)


def each_once(listings: Iterable[list[InputFile]]) -> list[InputFile]:
    return list({file.info.url: file for files in listings for file in files}.values())


def _natural(url: str) -> list[str | int]:
    """Sorts part-2 before part-10."""
    parts = re.split("([0-9]+)", url)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]

"""Sources that are read one after another, as `first.then(second)` makes them.

Invariant: each part sees only its own splits, under their own ids and phases. A part that has
ended is never asked for splits again, so nothing of it can follow the rows of the next.
"""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from typing import Any

import polars as pl

from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError, RestoreError
from tailrace_operators.source import Source, Split, SplitReader

_PHASES_PER_PART = 1 << 16
_PREFIX = "then/"


def check_same_parts(source: Source, known: Sequence[Split]) -> None:
    """A source would take splits that it does not know for none, and read everything again."""
    parts = len(source.parts) if isinstance(source, SourceSequence) else 0
    prefix = f"{_PREFIX}{parts}/"
    if any(not s.id.startswith(prefix) if parts else s.id.startswith(_PREFIX) for s in known):
        raise RestoreError(
            "A then() was added to this source or taken from it since the checkpoint, so its "
            "positions no longer apply. Put it back as it was (a source that has ended is not "
            "read again), or start with --fresh."
        )


class SourceSequence(Source):
    def __init__(self, first: Source, second: Source) -> None:
        if not isinstance(second, Source):
            raise JobBuildError(
                f'then takes a source, such as tr.FileSource("new/", watch="1s"), not {second!r}.'
            )
        self._current = 0
        self.parts: list[Source] = [
            part
            for source in (first, second)
            for part in (source.parts if isinstance(source, SourceSequence) else [source])
        ]

    def __copy__(self) -> SourceSequence:
        twin = object.__new__(SourceSequence)
        vars(twin).update(vars(self), parts=[copy(part) for part in self.parts])
        return twin

    def location(self) -> str:
        return " then ".join(part.location() for part in self.parts)

    def resolve(self, config: Config) -> pl.Schema:
        schemas = [pl.Schema(part.resolve(config)) for part in self.parts]
        for part, schema in zip(self.parts, schemas, strict=True):
            if part.events_of is not None:
                raise JobBuildError(
                    f"{part.location()} gives the changes of a table by its key, which must see "
                    "all of that table, so it cannot be part of then(). Read it by itself."
                )
            if not part.bounded and part is not self.parts[-1]:
                raise JobBuildError(
                    f"{part.location()} never ends, so the source after it would never be read. "
                    "Give it an end, or read both at once with union."
                )
            _check_columns(self.parts[0], schemas[0], part, schema)
        sinks = [part.rejects for part in self.parts if part.rejects is not None]
        if len({sink.location() for sink in sinks}) > 1:
            raise JobBuildError(
                "The sources of then() share one rejects= sink. Give them the same."
            )
        self.rejects = sinks[0] if sinks else None
        self.updating = any(part.updating for part in self.parts)
        self.bounded = self.parts[-1].bounded
        self.discover_every_ms = self.parts[-1].discover_every_ms
        self.longest_rest_ms = self.parts[-1].longest_rest_ms
        return schemas[0]

    def vet(self) -> None:
        for index in range(len(self.parts)):
            self._part(index).vet()

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        splits = []
        for index in range(len(self.parts)):
            own = [_unwrapped(split) for split in known if _index(split.id) == index]
            if known and index < len(self.parts) - 1 and all(split.finished for split in own):
                splits.append(self._wrapped(index, Split("", size=0, finished=True)))
            else:
                found = self._part(index).splits(own, parallelism, config)
                splits += [self._wrapped(index, split) for split in found]
        return splits

    def discover(self, config: Config) -> Sequence[Split]:
        last = len(self.parts) - 1
        return [self._wrapped(last, split) for split in self._part(last).discover(config)]

    def discovered_at(self, wanted: float) -> float:
        return self._part(len(self.parts) - 1).discovered_at(wanted)

    def hear_note(self, note: bytes) -> None:
        self._part(len(self.parts) - 1).hear_note(note)

    def begin_phase(self, phase: int) -> None:
        index = min(phase // _PHASES_PER_PART, len(self.parts) - 1)
        self._current = index
        self._part(index).begin_phase(phase - index * _PHASES_PER_PART)

    def part_of(self, split: Split) -> Source:
        return self._part(_index(split.id))

    def open(self, split: Split, config: Config) -> SplitReader:
        return self.part_of(split).open(_unwrapped(split), config)

    def rest(self, seconds: float, woken: threading.Event) -> bool:
        return self._part(self._current).rest(seconds, woken)

    def checkpointed(self, positions: Mapping[str, Any]) -> Future[None] | None:
        work = None
        for index in range(len(self.parts)):
            own = {_own_id(name): at for name, at in positions.items() if _index(name) == index}
            if "" not in own:
                if work is not None:
                    work.result()
                work = self._part(index).checkpointed(own)
        return work

    def close(self) -> None:
        for index in range(len(self.parts)):
            self._part(index).close()

    def _part(self, index: int) -> Source:
        self.parts[index].context = self.context
        return self.parts[index]

    def _wrapped(self, index: int, split: Split) -> Split:
        name = f"{_PREFIX}{len(self.parts)}/{index}/{split.id}"
        return replace(split, id=name, phase=index * _PHASES_PER_PART + split.phase)


def _index(split_id: str) -> int:
    return int(split_id.split("/", 3)[2])


def _own_id(split_id: str) -> str:
    return split_id.split("/", 3)[3]


def _unwrapped(split: Split) -> Split:
    return replace(split, id=_own_id(split.id), phase=split.phase % _PHASES_PER_PART)


def _check_columns(first: Source, wanted: pl.Schema, other: Source, found: pl.Schema) -> None:
    for name in (*wanted, *found):
        if name not in wanted or name not in found or wanted[name] != found[name]:
            raise JobBuildError(
                f"The sources of then() must have the same columns, but {name!r} is "
                f"{wanted.get(name, 'missing')} in {first.location()} and "
                f"{found.get(name, 'missing')} in {other.location()}. Give both the same schema=."
            )

"""The base of a source that copies a database's tables and then follows its log.

The first copy is splits of `COPY_PHASE`, and the log is one split of `LOG_PHASE`. Chunks are made
by `pack_events`. Events are applied by key, so a copy split may start over, under any snapshot, as
long as the log is read from before the oldest snapshot and its chunks are marked inconsistent until
it has passed the newest.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from tailrace_connectors.arguments import check_rejects
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError, RestoreError
from tailrace_operators.cdc.events import EVENTS, CapturedTable
from tailrace_operators.sink import Sink
from tailrace_operators.source import Source

COPY_PHASE = 0
LOG_PHASE = 1


@dataclass(frozen=True)
class TableRequest:
    """What `env.from_source` takes."""

    source: ChangeSource[CapturedTable]
    name: str
    columns: tuple[str, ...] | None
    as_text: tuple[str, ...]

    def choose(self, available: Sequence[str], key: Sequence[str]) -> list[str]:
        """The columns to capture, of those that the table has."""
        chosen = list(available if self.columns is None else dict.fromkeys(self.columns))
        if unknown := [name for name in (*chosen, *self.as_text) if name not in available]:
            raise JobBuildError(
                f"{self.name} has no column {unknown[0]!r}. Choose from {list(available)}."
            )
        if missing := [name for name in key if name not in chosen]:
            raise JobBuildError(f"Add {missing} to columns=: the key of {self.name} is needed.")
        return chosen


class ChangeSource[Table: CapturedTable](Source):
    bounded = False
    starts_consistent = False
    dialect: str
    """Whose SQL the tables' `declared_types` are in."""
    exclusive = False
    """Whether no other source can read at its `location`."""

    def __init__(self, rejects: Sink | None) -> None:
        check_rejects(rejects, 'tr.FileSink("rejects/")')
        self.table_rejects = rejects
        """Not `rejects`: only the step that keeps a table's rows knows one that came before."""
        self.tables: dict[str, Table] = {}
        """By name. Filled as the job is built."""

    def table(
        self, name: str, columns: Sequence[str] | None = None, as_text: Sequence[str] = ()
    ) -> TableRequest:
        """One table, for `env.from_source`. Tables of one object share one reader of the log.

        `columns` captures only those. Columns in `as_text` are read as the database prints them.
        """
        if not isinstance(name, str) or isinstance(columns, str) or isinstance(as_text, str):
            raise JobBuildError('Call table like this: table("orders", columns=["id", "total"]).')
        chosen = None if columns is None else tuple(columns)
        return TableRequest(self, name, chosen, tuple(as_text))  # type: ignore[arg-type]

    @abstractmethod
    def describe(self, request: TableRequest) -> Table:
        """As the job is built: check the server and the table, and create nothing."""

    def resolve(self, config: Config) -> pl.Schema:
        if not self.tables:
            raise JobBuildError(
                f'Name a table, as in env.from_source(tr.{type(self).__name__}(...).table("t")).'
            )
        return EVENTS

    def layouts(self) -> dict[str, list[list[str]]]:
        """How the tables' rows are stored. Keep it in the log's position, for `check_layouts`."""
        return {
            name: [list(t.key), t.schema.names(), [str(dtype) for dtype in t.schema.dtypes()]]
            for name, t in self.tables.items()
        }

    def check_layouts(self, stored: Mapping[str, list[list[str]]]) -> None:
        """Refuse to resume if a table's rows in the checkpoint are not as the job now has them."""
        for name, now in self.layouts().items():
            key, columns, types = before = stored.get(name, now)
            if before == now:
                continue
            old, new = dict(zip(columns, types, strict=True)), dict(zip(*now[1:], strict=True))
            changes = [f"{c!r} was added" for c in new if c not in old]
            changes += [f"{c!r} is gone" for c in old if c not in new]
            changes += [f"{c!r} was {old[c]}, is {t}" for c, t in new.items() if old.get(c, t) != t]
            changes += [f"the key was {key}"] if key != now[0] else []
            cure = "Run with --fresh to copy the tables again"
            if key == now[0] and old.items() <= new.items():
                cure += f", or go on as before with .table({name!r}, columns={columns})"
            what = ", ".join(changes) or "they are in another order"
            raise RestoreError(f"The columns of {name} differ from the checkpoint: {what}. {cure}.")

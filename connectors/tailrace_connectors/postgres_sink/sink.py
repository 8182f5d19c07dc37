"""The sink that users build. It loads the driver's modules only once it runs.

Invariant: only `dsn` knows the password, and no location, message or checkpoint repeats it.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import polars as pl

from tailrace_connectors.arguments import parse_timeout_s
from tailrace_connectors.postgres.dsn import Dsn
from tailrace_connectors.postgres_sink.values import flaw, sql_type
from tailrace_connectors.sink_keys import check_key, check_key_values, key_columns
from tailrace_connectors.sink_values import refuse_flaws
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError
from tailrace_core.secret import Secret
from tailrace_core.units import Duration
from tailrace_operators.batch import Batch
from tailrace_operators.sink import AtomicSink, Commit, Contents, SinkContext, SinkMode

if TYPE_CHECKING:
    from tailrace_connectors.postgres_sink.tables import Table

_LONGEST_NAME_BYTES = 63
_NAME = r'"(?:[^"]|"")+"|[^".]+'


class PostgresSink(AtomicSink):
    """A table of a PostgreSQL database. A job's tables in one database change together.

    Args:
        dsn: A connection string, such as "postgresql://user:password@host:5432/db".
        table: "name" or "schema.name", in the letter case that it has. It is created if missing.
        key: The columns that tell rows apart. With them rows are inserted, updated and deleted;
            without, appended.
        mode: What to do if the table has rows already: "error", "append" or "overwrite".
        timeout: How long the link may be dead before the job connects again. A commit that the
            server is working on may take any time.
    """

    def __init__(
        self,
        dsn: str | Secret,
        table: str,
        key: str | Sequence[str] | None = None,
        mode: SinkMode = "error",
        timeout: Duration = "1min",
    ) -> None:
        self.dsn = Dsn(dsn)
        self.names = _parse_table(table)
        self.key = key_columns(key)
        self.mode = mode
        self.timeout_s = parse_timeout_s(timeout)
        self.retracts = bool(self.key)

    def location(self) -> str:
        shown = (name if name.isidentifier() else f'"{name}"' for name in self.names)
        return f"{self.dsn.location}/{'.'.join(shown)}"

    def transaction_scope(self) -> Hashable:
        return self.dsn.session

    def resolve(self, schema: pl.Schema, config: Config) -> None:
        check_key(self.key, schema)
        for name, dtype in schema.items():
            _check_name(name, "column")
            sql_type(name, dtype)

    def prepare(self, context: SinkContext) -> None:
        declared = self.declared_types.get("postgresql", {})
        types = {n: declared.get(n) or sql_type(n, dtype) for n, dtype in context.schema.items()}
        self._table(context).prepare(types, create=not context.check_only)

    def check(self, batch: Batch) -> None:
        check_key_values(self.key, batch, self.location())
        refuse_flaws(batch.frame, self.key, self.location(), flaw)

    def markers(self, context: SinkContext) -> Mapping[str, int]:
        return self._table(context).markers()

    def contents(self, context: SinkContext) -> Contents:
        return self._table(context).contents()

    def apply(self, commit: Commit) -> None:
        self.apply_together([(self, commit)])

    @classmethod
    def apply_together(cls, commits: Sequence[tuple[Self, Commit]]) -> None:
        from tailrace_connectors.postgres_sink.transaction import apply_commits

        apply_commits([(sink._table(commit.context), commit) for sink, commit in commits])

    @classmethod
    def remove_together(cls, removals: Sequence[tuple[Self, Collection[str], SinkContext]]) -> None:
        from tailrace_connectors.postgres_sink.tables import empty_tables

        empty_tables([sink._table(context) for sink, _, context in removals])

    def close(self, context: SinkContext) -> None:
        if session := context.shared.pop("session", None):
            session.close()

    def _table(self, context: SinkContext) -> Table:
        from tailrace_connectors.postgres_sink.tables import Table, open_session

        if "session" not in context.shared:
            context.shared["session"] = open_session(self.dsn, self.timeout_s, context)
        return Table(context.shared["session"], self.names, self.key, self.location())


def _parse_table(table: str) -> tuple[str, ...]:
    found = re.fullmatch(rf"(?:({_NAME})\.)?({_NAME})", table) if isinstance(table, str) else None
    if found is None:
        raise JobBuildError(
            f'{table!r} is no table\'s name. Write "name" or "schema.name", with double quotes '
            "round a part that holds a dot."
        )
    parts = (part for part in found.groups() if part)
    names = tuple(p[1:-1].replace('""', '"') if p.startswith('"') else p for p in parts)
    for name in names:
        _check_name(name, "table")
    return names


def _check_name(name: str, kind: str) -> None:
    # The server would cut a long name short in silence.
    if not 0 < len(name.encode()) <= _LONGEST_NAME_BYTES or "\0" in name:
        raise JobBuildError(
            f"PostgreSQL cannot name a {kind} {name!r}: a name takes 1 to {_LONGEST_NAME_BYTES} "
            "bytes, none of them zero. Rename it."
        )

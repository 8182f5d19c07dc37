"""Inputs of many shapes, written by DuckDB from a row number, and the answers for them.

Invariant: a shape differs from `plain` in one respect, so that its cost can be put down to that.
"""

from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from benchmarks.generate import SPAN_MS, START_MS
from benchmarks.home import made_once
from benchmarks.job import EMIT_EVERY
from benchmarks.oracle import quoted

ROWS = 4_000_000
_USER = "'u' || (1000000 + hash(i) % 100000)"
_WIDE = ", ".join(f"(hash(i, {n}) % 10000)::INT AS c{n}" for n in range(195))
_NESTED = "{'page': {'path': '/p/' || i % 977, 'ms': i % 313}, 'tags': ['a', 'b' || i % 7]} AS more"


@dataclass(frozen=True)
class Shape:
    key: dict[str, str] = field(default_factory=lambda: {"user_id": _USER})
    """Each key column, as SQL over the row number `i`."""
    rows: int = ROWS
    more_columns: str = ""
    format: str = "csv"
    files: int = 2
    window_ms: int = 60_000
    slot_budget: str = ""

    def folder(self, parent: Path, name: str, rows: int) -> Path:
        """Its files, which are written on first use."""
        return made_once(parent / f"shape-{name}-{rows}", lambda folder: self._write(folder, rows))

    def answer(self, job: str, rows: int) -> str:
        key, events = ", ".join(self.key), self._events(rows, f"range({rows})")
        if job == "window":
            return f"""SELECT {key}, ts - ts % {self.window_ms} AS window_start, count(*) AS n,
                sum(amount)::BIGINT AS total FROM ({events}) GROUP BY ALL"""
        return f"""SELECT {key}, unnest(range(1, seen + 1, {EMIT_EVERY})) AS n
            FROM (SELECT {key}, count(*) AS seen FROM ({events}) GROUP BY ALL)"""

    def _events(self, rows: int, numbers: str) -> str:
        columns = [f"{sql} AS {name}" for name, sql in self.key.items()]
        columns += [
            "i AS event_id",
            "['view', 'cart', 'buy'][1 + (hash(i, 'kind') % 3)::INT] AS kind",
            "(100 + hash(i, 'amount') % 50000)::BIGINT AS amount",
            f"{START_MS} + i * {SPAN_MS} // {rows} - (hash(i, 'ts') % 2000)::BIGINT AS ts",
            self.more_columns,
        ]
        return f"SELECT {', '.join(filter(None, columns))} FROM {numbers} AS numbers(i)"

    def _write(self, folder: Path, rows: int) -> None:
        folder.mkdir()
        files = min(self.files, rows // 100)
        for n in range(files):
            # A few files cover the same time, as a topic's partitions do; many follow one another.
            span = (n, rows, files) if files <= 2 else (n * rows // files, (n + 1) * rows // files)
            target = quoted(folder / f"part-{n:05}.{self.format}")
            duckdb.sql(f"COPY ({self._events(rows, f'range{span}')}) TO {target}")


_ALL_IN_ONE_WINDOW = 24 * 3_600_000
SHAPES = {
    "plain": Shape(),
    "zipf": Shape({"user_id": "'u' || (1000000 + (100000 ** (hash(i) / 2 ** 64))::BIGINT)"}),
    "hot-key": Shape({"user_id": f"if(i % 10 > 0, 'u0000000', {_USER})"}),
    "10-keys": Shape({"user_id": "'u' || (1000000 + hash(i) % 10)"}),
    "50M-keys": Shape(
        {"user_id": "'u' || (i * 7919 % 50000017)"}, 50_000_000, window_ms=_ALL_IN_ONE_WINDOW
    ),
    "long-keys": Shape({"url": f"repeat('/some/long/path', 13) || {_USER}"}, ROWS // 4),
    "composite-keys": Shape(
        {
            "shop": "'shop-' || hash(i) % 100",
            "till": "(hash(i) // 100 % 100)::BIGINT",
            "card": "'c' || hash(i) // 10000 % 10",
        }
    ),
    "200-columns": Shape(rows=ROWS // 20, more_columns=_WIDE),
    "json": Shape(format="jsonl"),
    "nested-json": Shape(rows=ROWS // 2, more_columns=_NESTED, format="jsonl"),
    "10k-files": Shape(files=10_000),
    "one-file": Shape(rows=5 * ROWS, files=1),
    "parquet": Shape(format="parquet"),
    "state-10x-cache": Shape(
        {"user_id": "'u' || (10000000 + hash(i) % 20000000)"},
        5 * ROWS,
        window_ms=_ALL_IN_ONE_WINDOW,
        slot_budget="32mb",
    ),
}

"""Check a job's output against DuckDB's batch answer.

Invariant: the two are compared as multisets, so a row written twice is as wrong as a lost one.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import duckdb

from benchmarks.home import made_once
from benchmarks.job import EMIT_EVERY, EUR_RATE, JOIN_MS, SAMPLE_EVERY, WINDOW_MS

COLUMNS = {
    "etl": ("event_id", "user_id", "item_id", "kind", "amount", "ts", "amount_eur"),
    "window": ("user_id", "window_start", "n", "total", "biggest"),
    "bigstate": ("item_id",),
    "udf": ("user_id", "n"),
    "join": ("order_id", "user_id", "payment_id", "amount", "delay_ms"),
    "hugestate": ("item_id",),
}
TYPES = {"user_id": "VARCHAR", "kind": "VARCHAR", "amount_eur": "DECIMAL(18, 4)"}


@dataclass(frozen=True)
class Verdict:
    expected: int
    missing: int
    unexpected: int

    def __str__(self) -> str:
        wrong = f"{self.missing:,} missing and {self.unexpected:,} unexpected"
        return f"of {self.expected:,} rows, {wrong}"


def quoted(path: Path) -> str:
    return str(duckdb.ConstantExpression(str(path)))


def query(workload: str, data: Path) -> str:
    """The workload as one batch query."""
    events, orders, payments = (
        f"read_csv({quoted(data / f'{name}_csv/*.csv')})"
        for name in ("events", "orders", "payments")
    )
    return {
        "etl": f"""SELECT *, amount * {EUR_RATE}::DOUBLE AS amount_eur
            FROM read_json({quoted(data / "events_jsonl/*.jsonl")}) WHERE kind <> 'view'""",
        "window": f"""SELECT user_id, ts - ts % {WINDOW_MS} AS window_start, count(*) AS n,
            sum(amount)::BIGINT AS total, max(amount) AS biggest FROM {events} GROUP BY 1, 2""",
        "bigstate": f"SELECT DISTINCT item_id FROM {events}",
        "udf": f"""SELECT user_id, unnest(range({EMIT_EVERY}, seen + 1, {EMIT_EVERY})) AS n
            FROM (SELECT user_id, count(*) AS seen FROM {events} GROUP BY 1)""",
        "join": f"""SELECT o.order_id, o.user_id, p.payment_id, p.amount, p.ts - o.ts AS delay_ms
            FROM {orders} o JOIN {payments} p
            ON o.order_id = p.order_id AND p.ts BETWEEN o.ts AND o.ts + {JOIN_MS}""",
        "hugestate": f"""SELECT item_id FROM {events} WHERE item_id % {SAMPLE_EVERY} = 0
            QUALIFY row_number() OVER (PARTITION BY item_id) > 1""",
    }[workload]


def output_files(out: Path) -> list[Path]:
    return [
        path
        for path in sorted(out.rglob("*"))
        if path.is_file()
        and path.stat().st_size
        and not any(part.startswith((".", "_")) for part in path.relative_to(out).parts)
    ]


def reader(path: Path, columns: tuple[str, ...]) -> str:
    """Choose a reader by content, since some sinks write no file extension."""
    with path.open("rb") as file:
        head = file.readline(4096)
    if head.startswith(b"{"):
        return f"read_json({quoted(path)}, format='newline_delimited')"
    header = columns[0].encode() in head
    names = "" if header else f", names={list(columns)}"
    dialect = f"delim=',', quote='\"', all_varchar=true, header={header}{names}"
    return f"read_csv({quoted(path)}, {dialect})"


def check(workload: str, data: Path, out: Path) -> Verdict:
    """Compare the files under `out` with the batch answer, which is kept beside the data."""
    columns = COLUMNS[workload]
    typed = ", ".join(f"{c}::{TYPES.get(c, 'BIGINT')} AS {c}" for c in columns)
    batch = f"SELECT {typed} FROM ({query(workload, data)})"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.sql("SET enable_progress_bar = false")
        answer = data / f"answer-{zlib.crc32(batch.encode()):08x}.parquet"
        made_once(answer, lambda partial: db.sql(batch).write_parquet(str(partial)))
        db.sql(f"CREATE TABLE tally AS SELECT *, -1 AS diff FROM read_parquet({quoted(answer)})")
        expected = len(db.table("tally"))
        for path in output_files(out):
            source = reader(path, columns)
            weight = "diff::INT" if "diff" in db.sql(f"FROM {source}").columns else "1"
            db.sql(f"INSERT INTO tally SELECT {typed}, {weight} FROM {source}")
        [(missing, unexpected)] = db.sql(
            f"""SELECT coalesce(sum(greatest(-d, 0)), 0), coalesce(sum(greatest(d, 0)), 0)
            FROM (SELECT sum(diff) AS d FROM tally GROUP BY {", ".join(columns)})"""
        ).fetchall()
    return Verdict(expected, missing, unexpected)

"""What each query must give, as one batch query for DuckDB, and the check of an output against it.

Invariant: an output, with its retractions netted, is compared as a multiset of hashed rows.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import duckdb

from benchmarks.home import made_once
from benchmarks.nexmark.events import SIDE_KEYS, files
from benchmarks.oracle import Verdict, output_files, quoted


@dataclass(frozen=True)
class Answer:
    sql: str
    tables: tuple[str, ...] = ("bid",)
    updating: bool = False
    """The output has a last column, `_op`, that starts with + or -."""
    partitions: tuple[str, ...] = ()
    """Columns that name the output's folders."""
    settled: str = "*COLUMNS(lambda name: name <> 'sign')"
    """Where rows tie, any of `candidates` may win, and only these columns must equal ours."""
    candidates: str | None = None
    weight: str = "1"
    """How many of what is compared each row stands for."""


BID = "auction, bidder, price, ts, extra"
EUROS = "auction, bidder, (price * 0.908)::DECIMAL(23, 3) AS price, ts, extra"
DAY, MINUTE = "epoch_ms(ts)::DATE::VARCHAR", "strftime(epoch_ms(ts), '%H:%M')"
BANDS = ("true", "price < 10000", "price BETWEEN 10000 AND 999999", "price > 999999")
BID_COUNTS = ", ".join(f"count(*) FILTER ({band})" for band in BANDS)
DISTINCT_COUNTS = ", ".join(
    f"count(DISTINCT {column}) FILTER ({band})"
    for column in ("bidder", "auction")
    for band in BANDS
)
IN_TIME = "FROM auction a JOIN bid b ON id = b.auction AND b.ts BETWEEN a.ts AND expires"
SALES = f"(SELECT id, seller, category, expires, max(price) AS final {IN_TIME} GROUP BY ALL)"
OFFERS = f"SELECT a.*, bidder, price, b.ts AS ts_bid, b.extra AS extra_bid {IN_TIME}"
MEAN = "(sum(final) // count(*))::BIGINT"
SOLD, SELLING = ("auction", "bid"), ("person", "auction")

ANSWERS = {
    "q0": Answer(f"SELECT {BID} FROM bid"),
    "q1": Answer(f"SELECT {EUROS} FROM bid"),
    "q2": Answer("SELECT auction, price FROM bid WHERE auction % 123 = 0"),
    "q3": Answer(
        """SELECT name, city, state, a.id FROM auction a JOIN person p ON seller = p.id
        WHERE category = 10 AND state IN ('OR', 'ID', 'CA')""",
        SELLING,
    ),
    "q4": Answer(f"SELECT category, {MEAN} FROM {SALES} GROUP BY 1", SOLD, updating=True),
    "q5": Answer(
        """SELECT auction, count(*) FROM bid, range(5) AS back(slides)
        GROUP BY auction, ts // 2000 - slides
        QUALIFY count(*) = max(count(*)) OVER (PARTITION BY ts // 2000 - slides)"""
    ),
    "q6": Answer(
        f"""SELECT seller, {MEAN} FROM (FROM {SALES}
            QUALIFY row_number() OVER (PARTITION BY seller ORDER BY expires DESC, id DESC) <= 10)
        GROUP BY 1""",
        SOLD,
        updating=True,
    ),
    "q7": Answer(
        f"SELECT {BID} FROM bid QUALIFY price = max(price) OVER (PARTITION BY ts // 10000)"
    ),
    "q8": Answer(
        """SELECT id, name, ts // 10000 * 10000 FROM person p
        SEMI JOIN auction a ON p.id = seller AND p.ts // 10000 = a.ts // 10000""",
        SELLING,
    ),
    "q9": Answer(
        f"{OFFERS} QUALIFY row_number() OVER (PARTITION BY id ORDER BY price DESC, b.ts) = 1",
        SOLD,
        updating=True,
        settled="id, price, ts_bid",
        candidates=OFFERS,
    ),
    "q10": Answer(f"SELECT {BID}, {DAY} AS dt, {MINUTE} AS hm FROM bid", partitions=("dt", "hm")),
    "q11": Answer(
        """SELECT bidder, min(ts), max(ts) + 10000, count(*) FROM (
            SELECT *, count(*) FILTER (pause >= 10000) OVER (PARTITION BY bidder ORDER BY ts) AS n
            FROM (SELECT bidder, ts, ts - lag(ts) OVER (PARTITION BY bidder ORDER BY ts) AS pause
                FROM bid))
        GROUP BY bidder, n"""
    ),
    # The windows follow the clock, so only each bidder's total over all of them is known.
    "q12": Answer(
        "SELECT bidder, '' AS opens, '' AS closes, count(*) AS bids FROM bid GROUP BY bidder",
        settled="bidder",
        weight="bids",
    ),
    "q13": Answer(
        f"""SELECT auction, bidder, price, ts, side_value
        FROM bid JOIN side ON auction % {SIDE_KEYS} = side_key""",
        ("bid", "side"),
    ),
    "q14": Answer(
        f"""SELECT *, CASE WHEN hour(epoch_ms(ts)) IN (7, 19) THEN 'otherTime'
                WHEN hour(epoch_ms(ts)) BETWEEN 8 AND 18 THEN 'dayTime' ELSE 'nightTime' END,
            len(split(extra, 'c')) - 1
        FROM (SELECT {EUROS} FROM bid) WHERE price > 1000000 AND price < 50000000"""
    ),
    "q15": Answer(
        f"SELECT {DAY}, {BID_COUNTS}, {DISTINCT_COUNTS} FROM bid GROUP BY 1", updating=True
    ),
    "q16": Answer(
        f"""SELECT channel, {DAY}, max({MINUTE}), {BID_COUNTS}, {DISTINCT_COUNTS}
        FROM bid GROUP BY 1, 2""",
        updating=True,
    ),
    "q17": Answer(
        f"""SELECT auction, {DAY}, {BID_COUNTS}, min(price), max(price),
            (sum(price) // count(*))::BIGINT, sum(price)::BIGINT FROM bid GROUP BY 1, 2""",
        updating=True,
    ),
    "q18": Answer(
        "FROM bid QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY ts DESC) = 1",
        updating=True,
        settled="auction, bidder, ts",
        candidates="FROM bid",
    ),
    "q19": Answer(
        """SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC) AS place
        FROM bid QUALIFY place <= 10""",
        updating=True,
        settled="auction, price, place",
        candidates="FROM bid",
    ),
    "q20": Answer(
        """SELECT b.*, a.* EXCLUDE (id)
        FROM bid b JOIN auction a ON b.auction = id AND category = 10""",
        SOLD,
    ),
    "q21": Answer(
        """SELECT auction, bidder, price, channel, coalesce(
            (list_position(['apple', 'google', 'facebook', 'baidu'], lower(channel)) - 1)::VARCHAR,
            split(split(url, '&channel_id=')[2], '&')[1]) AS channel_id
        FROM bid WHERE channel_id IS NOT NULL"""
    ),
    "q22": Answer(
        """SELECT auction, bidder, price, channel,
            split_part(url, '/', 4), split_part(url, '/', 5), split_part(url, '/', 6) FROM bid"""
    ),
}


def check(query: str, data: Path, out: Path, header: bool) -> Verdict:
    """Compare the CSV files under `out` with the batch answer, which is kept beside the data."""
    answer = ANSWERS[query]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.sql("SET enable_progress_bar = false")
        for table in answer.tables:
            rows = quoted(files(data, table) / "*.csv")
            text = ", types={'side_value': 'VARCHAR'}" if table == "side" else ""
            db.sql(f"CREATE VIEW {table} AS FROM read_csv({rows}, sample_size=100{text})")
        result = db.sql(f"FROM ({answer.sql})")
        types = dict(zip(result.columns, map(str, result.types), strict=True))
        hashed = f"hash({answer.settled}) AS settled, {answer.weight} AS weight"
        expected = _kept(db, data, f"SELECT {hashed} FROM ({answer.sql})")
        whole = "NULL"
        if answer.candidates:
            whole = f"hash({', '.join(db.sql(answer.candidates).columns)})"
        db.sql(
            f"""CREATE TABLE given AS
            SELECT settled, whole, sum(weight * sign) AS weight FROM (
                SELECT {hashed}, {whole} AS whole, sign
                FROM ({_written(answer, types, output_files(out), header)}))
            GROUP BY ALL HAVING sum(weight * sign) <> 0"""
        )
        if answer.candidates:
            candidates = _kept(db, data, f"SELECT {whole} FROM ({answer.candidates})")
            # A row that is no candidate, or was taken back too often, must not cancel another.
            db.sql(
                f"""UPDATE given SET settled = whole
                WHERE weight < 0 OR whole NOT IN (FROM {candidates})"""
            )
        [counts] = db.sql(
            f"""SELECT (SELECT sum(weight) FROM {expected}),
                sum(greatest(-surplus, 0)), sum(greatest(surplus, 0))
            FROM (SELECT sum(weight) AS surplus FROM (
                SELECT settled, weight FROM given UNION ALL SELECT settled, -weight FROM {expected})
                GROUP BY settled)"""
        ).fetchall()
    return Verdict(*(count or 0 for count in counts))


def _kept(db: duckdb.DuckDBPyConnection, data: Path, sql: str) -> str:
    """The result of `sql`, computed once for each version of DuckDB and its hash function."""
    path = data / f"answer-{zlib.crc32(f'{duckdb.__version__} {sql}'.encode()):08x}.parquet"
    made_once(path, lambda partial: db.sql(sql).write_parquet(str(partial)))
    return f"read_parquet({quoted(path)})"


def _written(answer: Answer, types: dict[str, str], paths: list[Path], header: bool) -> str:
    """A query for the rows of these files in the answer's columns, each with its `sign`."""
    if not paths:
        return f"SELECT *, 1 AS sign FROM ({answer.sql}) LIMIT 0"
    stored = {name: kind for name, kind in types.items() if name not in answer.partitions}
    columns = stored | ({"_op": "VARCHAR"} if answer.updating else {})
    spelled = ", ".join(
        f"{duckdb.ConstantExpression(name)}: '{kind}'" for name, kind in columns.items()
    )
    sign = "if(_op ^@ '+', 1, -1)" if answer.updating else "1"
    return f"""SELECT * {"EXCLUDE (_op)" * answer.updating}, {sign} AS sign
        FROM read_csv([{", ".join(map(quoted, paths))}], columns={{{spelled}}}, header={header},
            auto_detect=false, hive_partitioning={bool(answer.partitions)},
            hive_types_autocast=false)"""

"""The queries in Flink SQL, in the shapes that the benchmark publishes, and their settings.

The benchmark lists q6 as one that Flink cannot run.
"""

from pathlib import Path

from benchmarks.nexmark.answers import ANSWERS
from benchmarks.nexmark.events import COLUMNS, HOT_CHANNELS, MAX_DELAY_S, SIDE_KEYS, TEXT, files

TUNING = {
    "table.local-time-zone": "UTC",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "1s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "table.exec.sink.upsert-materialize": "NONE",
}
"""A query's entry in OWN_TUNING overrides it."""
NO_MINI_BATCH = {"table.exec.mini-batch.enabled": "false"}
# A join of rows that are never taken back has nothing to fold. q9 keeps its mini-batches: without
# them Flink 2.3 leaves out the retractions of its top row.
OWN_TUNING = dict.fromkeys(("q3", "q7", "q20"), NO_MINI_BATCH)

BID = "auction, bidder, price, ts, extra"
EUROS = "auction, bidder, price * 0.908 AS price, ts, extra"
DAY, MINUTE = "DATE_FORMAT(rt, 'yyyy-MM-dd')", "DATE_FORMAT(rt, 'HH:mm')"
BANDS = ("price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000")
IN_TIME = "FROM auction a JOIN bid b ON id = b.auction AND b.ts BETWEEN a.ts AND expires"
AUCTION = "item, description, initial_bid, reserve, a.ts, expires, seller, category, a.extra"
WHOLE_BID = ", ".join(COLUMNS["bid"])
BOUNDS = "window_start, window_end"
TEN_SECONDS = "INTERVAL '10' SECOND"
HOPS = f"""(SELECT auction, COUNT(*) AS bids, window_start AS opens, window_end AS closes
    FROM HOP(TABLE timed_bid, DESCRIPTOR(rt), INTERVAL '2' SECOND, {TEN_SECONDS})
    GROUP BY auction, {BOUNDS})"""
NAMED_CHANNELS = " ".join(
    f"WHEN '{name.lower()}' THEN '{number}'" for number, name in enumerate(HOT_CHANNELS)
)


def by_band(*counted: str) -> str:
    filters = ["", *(f" FILTER (WHERE {band})" for band in BANDS)]
    return ", ".join(f"COUNT({what}){where}" for what in counted for where in filters)


def tumbling(table: str, time: str = "rt") -> str:
    return f"TUMBLE(TABLE {table}, DESCRIPTOR({time}), {TEN_SECONDS})"


REPORT = by_band("*", "DISTINCT bidder", "DISTINCT auction")
QUERIES = {
    "q0": f"SELECT {BID} FROM bid",
    "q1": f"SELECT {EUROS} FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    "q3": """SELECT name, city, state, a.id FROM auction a JOIN person p ON seller = p.id
        WHERE category = 10 AND state IN ('OR', 'ID', 'CA')""",
    "q4": f"""SELECT category, AVG(highest)
        FROM (SELECT category, MAX(price) AS highest {IN_TIME} GROUP BY id, category)
        GROUP BY category""",
    "q5": f"""SELECT auction, bids FROM {HOPS} counted
        JOIN (SELECT MAX(bids) AS most, opens, closes FROM {HOPS} GROUP BY opens, closes) best
        ON counted.opens = best.opens AND counted.closes = best.closes AND bids >= most""",
    "q7": f"""SELECT {BID} FROM timed_bid
        JOIN (SELECT MAX(price) AS highest, millis(window_start) AS opens
            FROM {tumbling("timed_bid")} GROUP BY {BOUNDS})
        ON price = highest AND ts >= opens AND ts < opens + 10000""",
    "q8": f"""SELECT id, name, millis(p.window_start)
        FROM (SELECT id, name, {BOUNDS} FROM {tumbling("timed_person")}
            GROUP BY id, name, {BOUNDS}) p
        JOIN (SELECT seller, {BOUNDS} FROM {tumbling("timed_auction")} GROUP BY seller, {BOUNDS}) a
        ON id = seller AND p.window_start = a.window_start AND p.window_end = a.window_end""",
    "q9": f"""SELECT id, {AUCTION}, bidder, price, ts_bid, extra_bid FROM (
            SELECT id, {AUCTION}, bidder, price, b.ts AS ts_bid, b.extra AS extra_bid,
                ROW_NUMBER() OVER (PARTITION BY id ORDER BY price DESC, b.ts) AS place {IN_TIME}) a
        WHERE place <= 1""",
    "q10": f"SELECT {BID}, {DAY} AS dt, {MINUTE} AS hm FROM bid",
    "q11": f"""SELECT bidder, millis(SESSION_START(rt, {TEN_SECONDS})),
            millis(SESSION_END(rt, {TEN_SECONDS})), COUNT(*)
        FROM timed_bid GROUP BY bidder, SESSION(rt, {TEN_SECONDS})""",
    "q12": f"""SELECT bidder, {BOUNDS}, COUNT(*) FROM {tumbling("bid", "arrived")}
        GROUP BY bidder, {BOUNDS}""",
    "q13": f"""SELECT auction, bidder, price, ts, side_value
        FROM bid, LATERAL TABLE(side_input(auction % {SIDE_KEYS})) AS found(side_value)""",
    "q14": f"""SELECT {BID},
            CASE WHEN HOUR(rt) BETWEEN 8 AND 18 THEN 'dayTime'
                WHEN HOUR(rt) BETWEEN 7 AND 19 THEN 'otherTime' ELSE 'nightTime' END,
            count_letter(extra, 'c')
        FROM (SELECT {EUROS}, rt FROM bid) WHERE price > 1000000 AND price < 50000000""",
    "q15": f"SELECT {DAY}, {REPORT} FROM bid GROUP BY {DAY}",
    "q16": f"SELECT channel, {DAY}, MAX({MINUTE}), {REPORT} FROM bid GROUP BY channel, {DAY}",
    "q17": f"""SELECT auction, {DAY}, {by_band("*")}, MIN(price), MAX(price), AVG(price), SUM(price)
        FROM bid GROUP BY auction, {DAY}""",
    "q18": f"""SELECT {WHOLE_BID} FROM (SELECT *,
            ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY rt DESC) AS place
            FROM timed_bid)
        WHERE place <= 1""",
    "q19": f"""SELECT * FROM (SELECT {WHOLE_BID},
            ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC) AS place FROM bid)
        WHERE place <= 10""",
    "q20": f"""SELECT b.auction, bidder, price, channel, url, b.ts AS ts_bid, b.extra AS extra_bid,
        {AUCTION} FROM bid b JOIN auction a ON b.auction = id WHERE category = 10""",
    "q21": f"""SELECT * FROM (SELECT auction, bidder, price, channel,
            CASE LOWER(channel) {NAMED_CHANNELS}
                ELSE REGEXP_EXTRACT(url, '(?:&|^)channel_id=([^&]*)', 1) END AS channel_id FROM bid)
        WHERE channel_id IS NOT NULL""",
    "q22": """SELECT auction, bidder, price, channel,
        SPLIT_INDEX(url, '/', 3), SPLIT_INDEX(url, '/', 4), SPLIT_INDEX(url, '/', 5) FROM bid""",
}


def literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def tables(data: Path) -> list[str]:
    """Only the `timed_` tables have a watermark, so no other query pays for one."""
    clocks = "rt AS to_time(ts), arrived AS PROCTIME()"
    watermark = f", WATERMARK FOR rt AS rt - INTERVAL '{MAX_DELAY_S}' SECOND"
    return [
        f"""CREATE TABLE {prefix}{name} (
            {", ".join(f"{c} {'STRING' if c in TEXT else 'BIGINT'}" for c in COLUMNS[name])},
            {clocks}{timing})
        WITH ('connector' = 'filesystem', 'format' = 'csv',
            'path' = {literal(files(data, name, header=False))})"""
        for name in ("person", "auction", "bid")
        for prefix, timing in (("", ""), ("timed_", watermark))
    ]


def statements(query: str, data: Path, out: Path | None) -> list[str]:
    """All that one job needs. With no `out`, the result is thrown away."""
    answer, sink, folders = ANSWERS[query], "'connector' = 'blackhole'", ""
    if out is not None:
        form = "csv-changes" if answer.updating else "csv"
        sink = f"'connector' = 'filesystem', 'path' = {literal(out)}, 'format' = '{form}'"
        folders = f"PARTITIONED BY ({', '.join(answer.partitions)})" * bool(answer.partitions)
    return [*tables(data), f"CREATE TABLE result_rows {folders} WITH ({sink}) AS {QUERIES[query]}"]

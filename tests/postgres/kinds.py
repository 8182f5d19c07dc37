"""Awkward values of many types: the SQL type, and pairs of a literal and what the job must see."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

from tailrace_connectors.postgres.column_types import INFINITE_DAYS

DAY_US = 86_400_000_000
# Random, so that it cannot be compressed and is stored apart from its row.
BIG = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 400))"
SETUP = """CREATE TYPE mood AS ENUM ('sad', 'so, so'); CREATE DOMAIN cents AS numeric(9, 2);
    CREATE DOMAIN price AS cents; CREATE TYPE pair AS (a int, b text)"""


def same(*texts):
    return [(text, text) for text in texts]


# A date or time given as an integer is outside Python's range, and is compared as days or micros.
KINDS = {
    "boolean": [("true", True), ("false", False)],
    "smallint": [("-32768", -32768)],
    "bigint": [("9223372036854775807", 2**63 - 1), ("-9223372036854775808", -(2**63))],
    "real": [("1.5", 1.5), ("-Infinity", float("-inf"))],
    "float8": [("0.30000000000000004", 0.1 + 0.2), ("5e-324", 5e-324), ("NaN", float("nan"))],
    "numeric(38,10)": [("-" + "9" * 28 + ".0000000001", Decimal("-" + "9" * 28 + ".0000000001"))],
    "numeric": same("NaN", "Infinity", "1.500", "1" + "0" * 60),
    "numeric(50,2)": same("1.50"),
    "price": [("12.3", Decimal("12.30"))],
    "text": same("", "\\N", "tab\there\nline\r\\ \b\f\v", "Grüße 🐘", "NULL", "\\."),
    "char(4)": [("ab", "ab  ")],
    "bytea": [("\\x00ff5c0a", b"\0\xff\\\n"), ("", b"")],
    "date": [
        ("2024-02-29", date(2024, 2, 29)),
        ("0001-01-01", date(1, 1, 1)),
        ("0001-12-31 BC", -719163),
        ("10000-01-01", 2932897),
        ("infinity", INFINITE_DAYS),
        ("-infinity", -INFINITE_DAYS),
    ],
    "timestamp": [
        ("1969-12-31 23:59:59.999999", datetime(1969, 12, 31, 23, 59, 59, 999999)),
        ("2024-03-10 02:30:00.5", datetime(2024, 3, 10, 2, 30, 0, 500000)),
        ("0001-12-31 12:00:00 BC", -719163 * DAY_US + DAY_US // 2),
        ("infinity", INFINITE_DAYS * DAY_US),
    ],
    "timestamptz": [
        ("2024-06-01 12:00:00+05:45", datetime(2024, 6, 1, 6, 15, tzinfo=UTC)),
        ("1800-01-01 00:00:00.00012+00", datetime(1800, 1, 1, 0, 0, 0, 120, tzinfo=UTC)),
        ("-infinity", -INFINITE_DAYS * DAY_US),
    ],
    "time": [("23:59:59.000001", time(23, 59, 59, 1)), ("00:00", time(0))],
    "timetz": same("12:00:00+05:45"),
    "interval": same("1 year 2 mons -3 days +04:05:06.7"),
    "uuid": same("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    "jsonb": same('{"a": [1, "x\\ny", null]}', "null"),
    "json": same('{ "a":1,  "a":2 }'),
    "mood": same("so, so"),
    "pair": same('(1,"a b")'),
    "text[]": same('{"a,b","say \\"hi\\"","NULL",NULL,""}', "{}"),
    "int[]": same("{{1,2},{3,NULL}}", "[0:1]={7,8}"),
    "tstzrange": same('["2024-01-01 00:00:00+00",infinity)'),
}
ROWS = max(map(len, KINDS.values())) + 1


def create_table(db, name):
    columns = ", ".join(f"c{i} {kind}" for i, kind in enumerate(KINDS))
    db.run(SETUP, f"CREATE TABLE {name} (id int PRIMARY KEY, {columns})")


def insert_rows(db, name, first_id):
    """A column is null after its last value."""
    with db.connect() as connection:
        for row in range(ROWS):
            texts = [pairs[row][0] if row < len(pairs) else None for pairs in KINDS.values()]
            marks = ", ".join(["%s"] * len(texts))
            connection.execute(f"INSERT INTO {name} VALUES ({first_id + row}, {marks})", texts)


def use_odd_settings(db):
    settings = "TimeZone = 'Asia/Kathmandu'; DateStyle = 'German'; IntervalStyle = 'sql_standard'"
    for setting in (*settings.split("; "), "bytea_output = escape", "extra_float_digits = -3"):
        db.run(f"ALTER DATABASE {db.name} SET {setting}")

"""CSV and JSON Lines, through `FileSource`, against Python's own `csv` and `json`.

Invariant: a row that is read has the values that the other parser finds, and neither rows nor
rejects depend on how a file is cut into splits, reads and batches.
"""

import csv
import io
import json
import math
import re
from datetime import date
from decimal import Decimal
from unittest.mock import patch

import polars as pl

from tailrace_connectors.files import FileSink
from tailrace_connectors.files.layout import USUAL_NULLS
from tailrace_connectors.files.text import boundaries, reader
from tests.files.driving import Reading, save

_NUMBER_WORDS = [b"0", b"-", b"+", b".", b"e", b"e-", b" ", b"9" * 19, b"NaN", b"\xc3", b"60"]
_CSV_WORDS = [b'"', b'"', b'""', b",", b'",', b',"', b"\n", b"\r", b"\r\n", b";", b'"\n']
_JSON_WORDS = [
    *(bytes([byte]) for byte in b'{}[]:,"\\\n\r\t'),
    *(b"null", b"true", b"\\u", b"\\ud83d", b"\\u0063", b"[" * 70, b'"c0":', b"-Infinity"),
]
_TRUTH = {True: ("true", "t", "1", "yes"), False: ("false", "f", "0", "no")}


_SCALARS = {
    pl.String(): lambda case: case.text(),
    pl.Int8(): lambda case: case.integer(8),
    pl.UInt32(): lambda case: case.integer(32, signed=False),
    pl.Int64(): lambda case: case.integer(64),
    pl.UInt64(): lambda case: case.integer(64, signed=False),
    pl.Float64(): lambda case: case.real(),
    pl.Boolean(): lambda case: case.chance(0.5),
    pl.Decimal(12, 2): lambda case: str(Decimal(case.integer(32)).scaleb(-2)),
    pl.Date(): lambda case: case.moment().date().isoformat(),
    pl.Datetime("us"): lambda case: case.moment().isoformat(case.choice(" T")),
    pl.Time(): lambda case: case.moment().time().isoformat(),
}


def _dtype(case, depth=0):
    if depth and case.chance(0.2):
        return pl.List(_dtype(case, depth - 1))
    if depth and case.chance(0.2):
        return pl.Struct(_schema(case, depth - 1))
    return pl.String() if case.chance(0.3) else case.choice(list(_SCALARS))


def _schema(case, depth=0):
    names = ["c0", "c1", "c2"][: case.randint(1, 3)]
    if depth and case.chance(0.3):
        # Polars takes some of these for patterns.
        names[-1] = case.choice(["*", "^c.$", "", *[case.text("" if case.hostile else "\0")] * 3])
    return {name: _dtype(case, depth) for name in names}


def _value(case, dtype):
    if case.chance(0.1):
        return None
    if isinstance(dtype, pl.List):
        return case.some(lambda: _value(case, dtype.inner), 3)
    if isinstance(dtype, pl.Struct):
        return _object(case, dtype.to_schema())
    return _SCALARS[dtype](case)


def _object(case, schema):
    names = case.sample(list(schema), len(schema)) if case.chance(0.3) else schema
    return {name: _value(case, schema[name]) for name in names if case.chance(0.9)}


def _csv_file(case, schema, separator):
    def cell(value):
        text = "" if value is None else str(value)
        quoted = re.search(f'[{separator}\r\n]|^"', text) or case.chance(0.2)
        return '"' + text.replace('"', '""') + '"' if quoted else text

    rows = case.some(lambda: [cell(_value(case, dtype)) for dtype in schema.values()], 8, 1)
    ending = case.choice(["\n", "\n", "\r\n", "\r"])
    return (ending.join(map(separator.join, rows)) + ending * case.randrange(3)).encode()


def _json_file(case, schema):
    def line():
        extra = {"other": _object(case, _schema(case, 2))} if case.chance(0.2) else {}
        separators = case.choice([(",", ":"), (", ", ": "), (" ,\t", " :\r")])
        fields = _object(case, schema) | extra
        return json.dumps(fields, separators=separators, ensure_ascii=case.chance(0.5))

    return case.choice(["\n", "\r\n", "\n \n"]).join(case.some(line, 5, 1)).encode()


def _means(text, value, dtype):
    """Whether `value` is what the text says."""
    if dtype == pl.String:
        return (value or "") == text
    text = text.strip(" ")
    if value is None:
        return text in ("", *USUAL_NULLS)
    if dtype == pl.Boolean:
        return text.lower() in _TRUTH[value]
    if dtype.is_float():
        return float(text) == value or (math.isnan(value) and math.isnan(float(text)))
    if dtype.is_numeric():
        return Decimal(text) == value
    whole, _, fraction = text.partition(".")
    numbers = [int(number) for number in re.findall(r"\d{4}(?=-)|\d{1,2}", whole)]
    if numbers[-1] == 60 and whole.count(":") == 2:
        return value.second == 0  # A leap second is the next minute's first.
    names = ["year", "month", "day"] * isinstance(value, date) + ["hour", "minute", "second"]
    parts = [getattr(value, name, 0) for name in names]
    micros = int(re.match(r"\d*", fraction)[0][:6].ljust(6, "0"))
    return [*numbers, 0, 0, 0][: len(parts)] == parts and micros == getattr(value, "microsecond", 0)


def _holds(parsed, value, dtype):
    """Whether `value` is the parsed JSON, whose numbers are still text."""
    if parsed is None:
        return value is None
    if isinstance(dtype, pl.Struct):
        return all(_holds(parsed.get(f.name), value[f.name], f.dtype) for f in dtype.fields)
    if isinstance(dtype, pl.List):
        return all(_holds(*pair, dtype.inner) for pair in zip(parsed, value, strict=True))
    if isinstance(parsed, dict | list):
        return _loads(value) == parsed
    if dtype == pl.String and value is None:
        return False
    return _means(json.dumps(parsed) if isinstance(parsed, bool) else parsed, value, dtype)


def _loads(text):
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)


def _read(case, name, data, **options):
    """The rows, and the lines of the rejects."""
    path = save(case.folder / name, data)
    options |= {"rejects": FileSink("unused"), "split_size": 1}
    whole = Reading(path, **options).run()
    assert case.hostile or whole.rejects.is_empty(), whole.rejects["reason"][0]
    step = case.randint(1, 40)
    with (
        patch.multiple(reader, _SMALLEST_READ_BYTES=step, HEAD_BYTES=step, CHUNK_BYTES=2 * step),
        patch.multiple(boundaries, _STEP_BYTES=step, _LONGEST_STEP_BYTES=step),
    ):
        cut = Reading(path, **options).run(case.randint(1, 2), case.choice([1, 3, 100]))
    assert cut.rows.equals(whole.rows), (data, cut.rows.rows(), whole.rows.rows())
    assert cut.rejects["line", "raw"].equals(whole.rejects["line", "raw"]), data
    return whole.rows, set(whole.rejects["line"])


def csv_values(case):
    schema, separator = _schema(case), case.choice(",,;\t|")
    data = case.damage(_csv_file(case, schema, separator), _CSV_WORDS + _NUMBER_WORDS)
    options = {"separator": separator, "header": False, "decimal_comma": False}
    rows, rejected = _read(case, "rows.csv", data, schema=schema, **options)
    text = io.StringIO(data.decode("utf-8-sig", "replace"), newline="")
    parser, expected, line = csv.reader(text, delimiter=separator, strict=True), [], 1
    lines = re.split("\r\n|\r|\n", text.getvalue())
    try:
        for cells in parser:
            if line not in rejected and lines[line - 1].strip(f"{separator} "):
                expected.append(cells)
            line = parser.line_num + 1
    except csv.Error:
        assert case.hostile
        return
    assert len(expected) == rows.height, (data, rows.rows())
    for cells, row in zip(expected, rows.rows(), strict=True):
        for each in zip(cells, row, schema.values(), strict=True):
            assert _means(*each), each


def json_values(case):
    schema = _schema(case, depth=2)
    data = case.damage(_json_file(case, schema), _JSON_WORDS + _NUMBER_WORDS)
    rows, rejected = _read(case, "rows.jsonl", data, schema=schema)
    lines = enumerate(data.removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1)
    kept = [line for number, line in lines if number not in rejected and line.strip(b" \t\r")]
    for line, row in zip(kept, rows.rows(named=True), strict=True):
        assert _holds(_loads(line.decode()), row, pl.Struct(schema)), (line, row)


def guessed_types(case):
    """With no schema, where the header, the separator and the types are all guessed."""
    if case.chance(0.5):
        schema = _schema(case, depth=2) | {"id": pl.Int64()}
        name, data = "rows.jsonl", b'{"id": 1}\n' + _json_file(case, schema)
    else:
        schema = {"id": pl.Int64()} | _schema(case)
        name, data = "rows.csv", f"{','.join(schema)}\n".encode() + _csv_file(case, schema, ",")
    data = case.damage(data, _CSV_WORDS + _JSON_WORDS + _NUMBER_WORDS)
    reading = Reading(save(case.folder / name, data)).run()
    assert case.hostile or "id" in reading.schema

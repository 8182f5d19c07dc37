"""Values of each MySQL type, as the binlog stores them and as a query prints them."""

import json
import struct
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

_LABELS = ("a", "b", "c")


class Kind(NamedTuple):
    declared: str
    logged_type: int
    metadata: bytes
    make: Callable
    """Gives a value, its bytes in the binlog, and its text."""
    digits: tuple[int, int] = (0, 0)
    charset: str = ""


def packed(data):
    """With the protocol's length before it."""
    return (
        bytes([len(data)]) if len(data) < 251 else b"\xfc" + struct.pack("<H", len(data))
    ) + data


LABELS = bytes([len(_LABELS)]) + b"".join(packed(label.encode()) for label in _LABELS)


def document(case, depth=3):
    if depth and case.chance(0.3):
        return case.some(lambda: document(case, depth - 1), 3)
    if depth and case.chance(0.4):
        return {case.text(): document(case, depth - 1) for _ in range(case.randrange(4))}
    scalars = [None, True, False, case.integer(64), case.integer(64, False), case.real()]
    return case.choice([*scalars, case.text(), case.text()])


def binary_json(case, value):
    """Its type, and its bytes. An SQL value is given as a tuple of those two."""
    if value is None or isinstance(value, bool):
        return 4, bytes([(None, True, False).index(value)])
    if isinstance(value, int):
        kinds = zip(range(5, 11), (2, 2, 4, 4, 8, 8), (True, False) * 3, strict=True)
        for kind, size, signed in kinds:
            if 0 <= value + (signed << 8 * size - 1) < 1 << 8 * size:
                return kind, value.to_bytes(size, "little", signed=signed)
    if isinstance(value, float):
        return 11, struct.pack("<d", value)
    if isinstance(value, str):
        data = value.encode()
        return 12, bytes([len(data) & 127 | 128, len(data) >> 7]) + data
    if isinstance(value, tuple):
        return 15, bytes([value[0], len(value[1])]) + value[1]
    large, is_object = case.chance(0.3), isinstance(value, dict)
    width, keys = 2 + 2 * large, [key.encode() for key in value] if is_object else []
    start = 2 * width + len(keys) * (width + 2) + len(value) * (width + 1)
    entries = heap = b""
    for key in keys:
        entries += (start + len(heap)).to_bytes(width, "little") + struct.pack("<H", len(key))
        heap += key
    for member in value.values() if is_object else value:
        kind, data = binary_json(case, member)
        if 4 <= kind <= (8 if large else 6):
            entries += bytes([kind]) + data.ljust(width, b"\0")
        else:
            entries += bytes([kind]) + (start + len(heap)).to_bytes(width, "little")
            heap += data
    sizes = b"".join(n.to_bytes(width, "little") for n in (len(value), start + len(heap)))
    return (0 if is_object else 2) + large, sizes + entries + heap


def _integer(size, signed):
    def make(case):
        value = case.integer(8 * size, signed)
        return value, value.to_bytes(size, "little", signed=signed), str(value)

    return make


def _double(case):
    value = case.real()
    return value, struct.pack("<d", value), repr(value)


def _decimal(case):
    cents = case.integer(39)
    whole, fraction = divmod(abs(cents), 100)
    data = struct.pack(">BIB", whole // 10**9 | 0x80, whole % 10**9, fraction)
    value = Decimal(cents).scaleb(-2)
    return value, bytes(byte ^ 0xFF * (cents < 0) for byte in data), str(value)


def _text(prefix, encoding="utf-8"):
    def make(case):
        value = case.text()
        data = value.encode(encoding)
        return value, len(data).to_bytes(prefix, "little") + data, data

    return make


def _binary(case):
    data = case.randbytes(case.randrange(5)).rstrip(b"\0")
    return data.ljust(4, b"\0"), packed(data), data.ljust(4, b"\0")


def _date(case):
    day = case.moment().date()
    return day, (day.year << 9 | day.month << 5 | day.day).to_bytes(3, "little"), str(day)


def _datetime(case):
    at = case.moment()
    day, clock = (at.year * 13 + at.month) << 5 | at.day, at.hour << 12 | at.minute << 6 | at.second
    return at, ((1 << 39 | day << 17 | clock) << 24 | at.microsecond).to_bytes(8), str(at)


def _timestamp(case):
    seconds = case.randrange(1, 2**31)
    at = datetime.fromtimestamp(seconds, UTC)
    return at, seconds.to_bytes(4), f"{at:%F %T}"


def _time(case):
    sign, hours = case.choice([-1, 1]), case.randrange(839)
    minutes, seconds = case.randrange(60), case.randrange(60)
    value = sign * timedelta(hours=hours, minutes=minutes, seconds=seconds)
    data = (0x800000 + sign * (hours << 12 | minutes << 6 | seconds)).to_bytes(3)
    return value, data, f"{'-' * (sign < 0)}{hours:02}:{minutes:02}:{seconds:02}"


def _year(case):
    year = case.randint(1901, 2155)
    return year, bytes([year - 1900]), str(year)


def _bits(case):
    value = case.integer(12, signed=False)
    return value, value.to_bytes(2), value.to_bytes(2)


def _enum(case):
    index = case.randrange(len(_LABELS))
    return _LABELS[index], bytes([index + 1]), _LABELS[index]


def _set(case):
    mask = case.randrange(8)
    value = ",".join(label for bit, label in enumerate(_LABELS) if mask >> bit & 1)
    return value, bytes([mask]), value


def _json(case):
    value = {"a": [case.integer(64), case.text(without="\x7f"), None]}
    kind, data = binary_json(case, value)
    text = json.dumps(value, ensure_ascii=False)
    return text, struct.pack("<IB", len(data) + 1, kind) + data, text


KINDS = [
    Kind("int", 3, b"", _integer(4, True)),
    Kind("mediumint", 9, b"", _integer(3, True)),
    Kind("bigint unsigned", 8, b"", _integer(8, False)),
    Kind("double", 5, b"\x08", _double),
    Kind("decimal(12,2)", 246, b"\x0c\x02", _decimal, (12, 2)),
    Kind("varchar(50)", 15, b"\xc8\x00", _text(1), charset="utf8mb4"),
    Kind("char(70)", 254, b"\xee\x18", _text(2), charset="utf8mb4"),
    Kind("text", 252, b"\x02", _text(2, "utf-16-be"), charset="utf16"),
    Kind("binary(4)", 254, b"\xfe\x04", _binary),
    Kind("date", 10, b"", _date),
    Kind("datetime(6)", 18, b"\x06", _datetime, (0, 6)),
    Kind("timestamp", 17, b"\x00", _timestamp),
    Kind("time", 19, b"\x00", _time),
    Kind("year", 13, b"", _year),
    Kind("bit(12)", 16, b"\x04\x01", _bits),
    Kind("enum('a','b','c')", 254, b"\xf7\x01", _enum, charset="utf8mb4"),
    Kind("set('a','b','c')", 254, b"\xf8\x01", _set, charset="utf8mb4"),
    Kind("json", 245, b"\x04", _json),
]

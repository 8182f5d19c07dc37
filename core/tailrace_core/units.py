"""Read durations and sizes as users write them, in Flink's units.

Invariant: a value is read exactly or refused. A duration is never rounded.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction

from tailrace_core.errors import ConfigError

type Duration = str | int | float | timedelta

_QUANTITY = re.compile(r"\s*([+-]?(?:\d{1,99}(?:\.\d{0,99})?|\.\d{1,99}))\s*+([a-z]*)\s*")
# Timers count nanoseconds in 64 bits, which last for 292 years.
_LONGEST_DAYS = 100_000

_MS_PER_UNIT = {
    name: ms
    for ms, names in [
        (1, ["", "ms", "milli", "millis", "millisecond", "milliseconds"]),
        (1000, ["s", "sec", "secs", "second", "seconds"]),
        (60_000, ["m", "min", "mins", "minute", "minutes"]),
        (3_600_000, ["h", "hour", "hours"]),
        (86_400_000, ["d", "day", "days"]),
    ]
    for name in names
}

_BYTES_PER_UNIT = {
    name: 1024**power
    for power, names in enumerate(
        [
            ["", "b", "bytes"],
            ["k", "kb", "kib", "kibibytes"],
            ["m", "mb", "mib", "mebibytes"],
            ["g", "gb", "gib", "gibibytes"],
            ["t", "tb", "tib", "tebibytes"],
        ]
    )
    for name in names
}


def parse_duration_ms(value: Duration, *, signed: bool = False) -> int:
    """Return `value` in milliseconds. A bare number is milliseconds already."""
    if isinstance(value, timedelta):
        ms: Fraction | None = Fraction(value // timedelta(microseconds=1), 1000)
    else:
        ms = _quantity(value, _MS_PER_UNIT)
    if ms is None:
        raise ConfigError(
            f"{value!r} is not a duration. Write it like '500ms', '10 s', '1min', '1h' or '1d', "
            "or give a timedelta or a number of milliseconds."
        )
    if ms < 0 and not signed:
        raise ConfigError(f"The duration {value!r} is negative. Give zero or more.")
    if abs(ms) > _LONGEST_DAYS * _MS_PER_UNIT["d"]:
        raise ConfigError(f"The duration {value!r} is too long. Give up to {_LONGEST_DAYS:,} days.")
    if ms != int(ms):
        raise ConfigError(
            f"The duration {value!r} is not a whole number of milliseconds. "
            "A bare number counts milliseconds; for seconds, write it like '0.5s'."
        )
    return int(ms)


def parse_size(value: str | int) -> int:
    """Return `value` in bytes. As in Flink, a kilobyte is 1024 bytes."""
    size = _quantity(value, _BYTES_PER_UNIT)
    if size is None or not 0 <= size < 2**63:
        raise ConfigError(
            f"{value!r} is not a size. Write it like '64kb', '512 MB' or '2g', "
            "or give a number of bytes."
        )
    return int(size)


def format_size(n: float) -> str:
    """Return a number of bytes as short text, such as `1.5 MB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if abs(n) < 1024:
            return f"{round(n, 1):g} {unit}"
        n /= 1024
    return f"{round(n, 1):g} TB"


def _quantity(value: object, units: Mapping[str, int]) -> Fraction | None:
    match = _QUANTITY.fullmatch(str(value).lower())
    if match is None or match[2] not in units:
        return None
    return Fraction(match[1]) * units[match[2]]


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"

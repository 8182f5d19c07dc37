"""Find a step's commonest key from a few rows a second.

Invariant: its cost does not grow with the rows, and no value of a key can make it fail the job.
"""

import random
import time
from collections import Counter, deque
from collections.abc import Sequence

import polars as pl

from tailrace_proto.job_pb2 import HotKey

_AT_FIRST_EVERY_S = 0.25
_EVERY_S = 1.0
_ROWS_AT_A_TIME = 25
_KEPT = 300
_ENOUGH = 100
_LONGEST_KEY = 80


class KeySample:
    def __init__(self) -> None:
        self._keys: deque[str] = deque(maxlen=_KEPT)
        self._due = 0.0
        self._random = random.Random(0)

    def offer(self, frame: pl.DataFrame, key: Sequence[str]) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (_AT_FIRST_EVERY_S if len(self._keys) < _KEPT else _EVERY_S)
        # At random: a fixed stride could fall in step with the data.
        rows = self._random.choices(range(frame.height), k=min(frame.height, _ROWS_AT_A_TIME))
        try:
            # One by one: a gather goes through Polars' thread pool, which costs far more.
            columns = [list(map(frame.get_column(name).item, rows)) for name in key]
        except Exception, pl.exceptions.PanicException:
            self._due = float("inf")  # Such as a date that Python cannot hold.
            return
        self._keys.extend(", ".join(map(_shown, values)) for values in zip(*columns, strict=True))

    def commonest(self) -> HotKey | None:
        if len(self._keys) < _ENOUGH:
            return None
        ((key, count),) = Counter(self._keys).most_common(1)
        shown = key if len(key) <= _LONGEST_KEY else f"{key[:_LONGEST_KEY]}..."
        return HotKey(key=shown, share=count / len(self._keys))


def _shown(value: object) -> str:
    text = "null" if value is None else repr(value) if isinstance(value, str) else str(value)
    # Long keys often share their start.
    return text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]}{hash(text)}"

"""Let a trickle of rows gather, since a batch of one row costs every step as much as one of many.

Invariant: a row after a quiet spell is not held, and no row is held beyond `LONGEST_S`.
"""

from collections import deque

LONGEST_S = 0.05
_WORTHWHILE_ROWS = 16
_PAUSE_S = 0.2


class Gathering:
    def __init__(self) -> None:
        # Several, so that one small reading from a busy source causes no wait.
        self._readings: deque[tuple[float, int]] = deque(maxlen=16)

    def note(self, now_s: float, rows: int) -> None:
        if not rows:
            return
        if self._readings and now_s - self._readings[-1][0] > _PAUSE_S:
            self._readings.clear()  # Counted in, a pause would make a busy source look slow.
        self._readings.append((now_s, rows))

    def wait_s(self, now_s: float) -> float:
        """For a source that has run dry: until a worthwhile batch is likely to have come."""
        if not self._readings:
            return 0.0
        first_s, last_s = self._readings[0][0], self._readings[-1][0]
        s_per_row = (last_s - first_s) / sum(rows for _, rows in self._readings)
        return max(0.0, last_s + min(_WORTHWHILE_ROWS * s_per_row, LONGEST_S) - now_s)

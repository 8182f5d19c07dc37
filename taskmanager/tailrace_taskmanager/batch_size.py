"""Size a task's batches by time: large while it is fast, a few rows behind a slow function.

A barrier waits behind a bounded number of batches, so this is what keeps checkpoints quick.
"""

from collections import deque

_MAX_ROWS = 131_072
_MAX_BYTES = 8 << 20
_TARGET_S = 0.05
_MAX_LOAD = 2
_BEYOND_NOISE = 10


class BatchSize:
    def __init__(self) -> None:
        self.rows = 1
        self._fixed_cost_s: float | None = None
        self._rates: deque[float] = deque(maxlen=8)

    def observe(self, rows: int, size_bytes: int, seconds: float, load: float = 0.0) -> None:
        """The task spent `seconds` on a batch, and made `load` of the batches that receivers want.

        Waits for credit do not count: tasks that share a thread would shrink each other to nothing.
        """
        if self._fixed_cost_s is None:
            # The first batch also pays for loading whatever the steps need.
            self._fixed_cost_s = 0.0
            return
        # What one row alone takes is a cost per call, which smaller batches would only multiply.
        if self.rows == 1:
            self._fixed_cost_s = seconds
        elif seconds < self._fixed_cost_s:
            self._fixed_cost_s = max(seconds, self._fixed_cost_s / 2)
        target_s = max(_TARGET_S, 4 * self._fixed_cost_s)

        # A busy machine delays batches at random. The best recent rate is the task's own, unless
        # this batch was far too slow for that to explain.
        if seconds > _BEYOND_NOISE * target_s:
            self._rates.clear()
        self._rates.append(rows / max(seconds, 1e-6))
        affordable = min(int(max(self._rates) * target_s), 2 * self.rows)
        if seconds <= target_s:
            affordable = max(self.rows, affordable)
        fitting = rows * _MAX_BYTES // max(size_bytes, 1)
        wanted = int(rows * _MAX_LOAD / load) if load else _MAX_ROWS
        self.rows = max(1, min(affordable, fitting, wanted, _MAX_ROWS))

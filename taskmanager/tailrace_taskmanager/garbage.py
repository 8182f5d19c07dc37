"""Collect a slot's cyclic garbage by the clock, instead of by the number of objects made.

Invariant: the timed collections take at most a two-hundredth of a core, however large the heap.
"""

import gc
import threading
import time

_LEAST_INTERVAL_S = 15.0
_REST_PER_WORK = 200


def collect_in_background(least_interval_s: float = _LEAST_INTERVAL_S) -> None:
    # Batches of row objects hold no cycles, and would set off a collection every 2,000 rows.
    gc.set_threshold(200_000)
    threading.Thread(target=_collect, args=[least_interval_s], name="garbage", daemon=True).start()


def _collect(least_interval_s: float) -> None:
    """Each request to S3 leaves cycles, which would take many minutes to reach that threshold."""
    work_s = 0.0
    while True:
        time.sleep(max(least_interval_s, _REST_PER_WORK * work_s))
        began = time.thread_time()
        gc.collect()
        work_s = time.thread_time() - began

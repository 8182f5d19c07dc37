"""Follow a source's topics from a thread: their partitions and ends, and commit to the group.

Invariant: an end counts only while it is fresh, so a partition that cannot be reached is never
taken for one that is quiet. No failure here fails the job.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from tailrace_connectors.kafka.admin import Admin, Topic
from tailrace_connectors.kafka.brokers import Brokers
from tailrace_connectors.kafka.clients import LoginError
from tailrace_connectors.kafka.group import Group
from tailrace_connectors.kafka.positions import Partition
from tailrace_core.errors import TailraceError
from tailrace_operators.operator import Context

_EVERY_S = 1.0
_TIMEOUT_S = 2.0
_FRESH_S = 2 * _TIMEOUT_S


class Watcher:
    def __init__(
        self,
        brokers: Brokers,
        topics: Sequence[str],
        group: str,
        context: Context,
        offsets: Callable[[], Mapping[Partition, int]],
    ) -> None:
        """`offsets` tells, from any thread, how far this subtask has read."""
        self.topics: dict[str, Topic] = {}
        self.refusal: LoginError | None = None
        self._topics_at = self._ends_at = -_EVERY_S
        self._names = topics
        self._group = Group(brokers, group, _TIMEOUT_S)
        self._context = context
        self._offsets = offsets
        self._admin = Admin(brokers, _TIMEOUT_S)
        self._ends: dict[Partition, tuple[int, float]] = {}
        self._committed: Mapping[Partition, int] = {}
        self._due: Mapping[Partition, int] = {}
        self._complaints: set[str] = set()
        self._committing = ThreadPoolExecutor(1, "kafka-commit")
        self._closed = False
        self._look_now = threading.Event()
        self._look()
        self._thread = threading.Thread(target=self._watch, name="kafka-watch", daemon=True)
        self._thread.start()

    def end(self, partition: Partition) -> int | None:
        """None if it has not been heard lately."""
        end, heard_at = self._ends.get(partition, (0, -_FRESH_S))
        return end if time.monotonic() - heard_at < _FRESH_S else None

    def topics_at(self, wanted: float) -> float:
        """When `topics` was asked for. If that is before `wanted`, it is asked for again."""
        if self._topics_at < wanted:
            self._look_now.set()
        return self._topics_at

    def commit(self, offsets: Mapping[Partition, int]) -> Future[None] | None:
        """To be waited for while commits work, as the slot ends straight after a job's last one."""
        self._due = offsets
        committing = self._committing.submit(self._commit)
        return None if self._complaints else committing

    def close(self) -> None:
        self._closed = True
        self._look_now.set()
        self._committing.shutdown(cancel_futures=True)
        self._group.close()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed:
            self._look_now.wait(_EVERY_S)
            self._look_now.clear()
            if not self._closed:
                self._look()

    def _look(self) -> None:
        asked_at = time.monotonic()
        try:
            topics = self._admin.topics(self._names)
        except LoginError as error:
            self.refusal = error
            return
        except TailraceError as error:
            self._complain("look", f"{error}. The job waits, and goes on by itself.")
            return
        self._complaints.discard("look")
        self.topics, self._topics_at = topics, asked_at
        if asked_at >= self._ends_at + _EVERY_S:
            self._look_at_ends()

    def _look_at_ends(self) -> None:
        self._ends_at = asked_at = time.monotonic()
        ends = self._admin.reachable_ends(p for t in self.topics.values() for p in t.partitions)
        self._ends = self._ends | {partition: (end, asked_at) for partition, end in ends.items()}
        offsets = self._offsets()
        lags = (max(self._ends[p][0] - offsets[p], 0) for p in offsets.keys() & self._ends.keys())
        self._context.counters.gauges = {"lag_rows": sum(lags)}

    def _commit(self) -> None:
        if (due := self._due) == self._committed:
            return
        try:
            self._group.commit(due)
        except TailraceError as error:
            self._complain("commit", f"{error}. Checkpoints hold them all the same.")
        else:
            self._committed = due
            self._complaints.discard("commit")

    def _complain(self, subject: str, message: str) -> None:
        if subject not in self._complaints:
            self._complaints.add(subject)
            self._context.run.notify(f"{self._context.step_name}: {message}")

"""Tell the user on stderr how a job is going: one live line on a terminal, plain lines elsewhere.

Invariant: each notice is said once, and the live line never wraps or remains.
"""

import os
import sys
import time
from collections import deque

from tailrace.client.result import JobResult, metrics_of
from tailrace.client.wording import counted, printable, rounded
from tailrace_core.units import format_duration
from tailrace_proto import client_pb2
from tailrace_proto.client_pb2 import JobStatus
from tailrace_proto.job_pb2 import StepInfo

_CLEAR_LINE = "\r\x1b[K"
_BAR_WIDTH = 16
_RATE_WINDOW_S = 5.0
_FIRST_PLAIN_LINE_S = 10.0
_LONGEST_PLAIN_GAP_S = 300.0
_WAIT_WORTH_SAYING_S = 2.0


def _oddities(result: JobResult) -> list[str]:
    counts = {
        "late row": result.late_rows,
        "rejected row": result.rejected_rows,
        "restart": result.restarts,
    }
    return [counted(number, noun) for noun, number in counts.items() if number]


def _share_read(status: JobStatus) -> float | None:
    # Each source has its own unit, so their shares are averaged, not their sizes added.
    sources = [m for m in metrics_of(status, StepInfo.SOURCE) if m.input_size]
    if not (status.bounded and sources):
        return None
    return sum(min(1.0, m.input_read / m.input_size) for m in sources) / len(sources)


class Progress:
    """A quiet one says only what the user must not miss: notices, and long waits."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not quiet
        self._line_is_shown = False
        self._began = time.monotonic()
        self._next_plain_line_s = _FIRST_PLAIN_LINE_S
        self._samples: deque[tuple[float, int]] = deque()
        self._last_notice = -1
        self._waiting = ("", self._began)
        self._wait_was_said = False
        self._stuck: set[int] = set()

    def say(self, text: str) -> None:
        self.clear()
        print(printable(text), file=sys.stderr, flush=True)

    def quieten(self) -> None:
        self._quiet, self._live = True, False

    def clear(self) -> None:
        if self._line_is_shown:
            self._line_is_shown = False
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def started(self, status: JobStatus) -> None:
        if not self._quiet:
            self.say(
                f"Job {status.name!r} started: id {status.id}, parallelism "
                f"{status.parallelism}, {status.backend} backend."
            )

    def update(self, status: JobStatus) -> None:
        now = time.monotonic()
        self._say_events(status, now)
        result = JobResult.of(status)
        rate = self._rate(now, result.rows_read)
        elapsed_s = now - self._began
        if self._live:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = printable(self._line(status, result, rate))[: width - 1]
            self._line_is_shown = True
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        elif elapsed_s >= self._next_plain_line_s and not self._quiet:
            self._next_plain_line_s = elapsed_s + min(elapsed_s, _LONGEST_PLAIN_GAP_S)
            self.say(f"Job {status.name!r}: {self._line(status, result, rate)}")

    def summarise(self, status: JobStatus) -> None:
        if self._quiet:
            return
        result = JobResult.of(status)
        rate = rounded(result.rows_read / max(result.seconds, 0.001))
        parts = [
            f"{counted(result.rows_read, 'row')} read ({rate}/s)",
            f"{result.rows_written:,} written",
            counted(result.checkpoints, "checkpoint"),
            *_oddities(result),
        ]
        ending = f"{result.state.lower()} after {format_duration(result.seconds)}"
        self.say(f"Job {status.name!r} {ending}: {', '.join(parts)}.")

    def _say_events(self, status: JobStatus, now: float) -> None:
        for notice in status.notices:
            if notice.sequence > self._last_notice:
                self._last_notice = notice.sequence
                self.say(notice.text)
        stuck = {slot.subtask: slot.stuck_at for slot in status.slots if slot.stuck_at}
        for subtask in stuck.keys() - self._stuck:
            self.say(f"Slot {subtask} has spent several seconds in {stuck[subtask]}.")
        self._stuck |= stuck.keys()
        if status.waiting_for != self._waiting[0]:
            self._waiting, self._wait_was_said = (status.waiting_for, now), False
        long_wait = status.waiting_for and now - self._waiting[1] >= _WAIT_WORTH_SAYING_S
        if long_wait and not self._wait_was_said:
            self._wait_was_said = True
            self.say(f"Waiting for {status.waiting_for}")

    def _rate(self, now: float, rows: int) -> float:
        self._samples.append((now, rows))
        while now - self._samples[0][0] > _RATE_WINDOW_S:
            self._samples.popleft()
        then, rows_then = self._samples[0]
        return max(0, rows - rows_then) / (now - then) if now > then else 0.0

    def _line(self, status: JobStatus, result: JobResult, rate: float) -> str:
        parts = [
            counted(result.rows_read, "row"),
            f"{rounded(rate)} rows/s",
            counted(result.checkpoints, "checkpoint"),
            *_oddities(result),
            format_duration(result.seconds),
        ]
        if (share := _share_read(status)) is not None:
            bar = "#" * int(share * _BAR_WIDTH)
            parts.insert(0, f"[{bar:-<{_BAR_WIDTH}}] {share:.0%}" if self._live else f"{share:.0%}")
        if status.state != client_pb2.RUNNING:
            parts.insert(0, result.state.lower())
        return ", ".join(parts)

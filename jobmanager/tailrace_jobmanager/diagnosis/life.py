"""Findings about whether a job runs at all."""

from collections.abc import Iterator

from tailrace_core.units import format_duration
from tailrace_jobmanager.diagnosis.evidence import Evidence
from tailrace_proto.client_pb2 import Finding, JobState
from tailrace_proto.job_pb2 import Failure

_RECENT_MS = 10 * 60_000


def waiting(job: Evidence) -> Iterator[Finding]:
    if what := job.status.waiting_for:
        for_slots = what[0].isdigit()
        yield Finding(
            kind="waiting",
            severity=Finding.CRITICAL,
            text=f"The job waits for {what.rstrip('.')}.",
            cure="Start another TaskManager, or end another job."
            if for_slots
            else "It goes on by itself once that is put right.",
        )


def restarts(job: Evidence) -> Iterator[Finding]:
    recent = [at for at in job.failures_ms if job.now_ms - at < _RECENT_MS]
    if not recent:
        return
    failure, ago = job.status.failure, format_duration((job.now_ms - recent[-1]) / 1000)
    times = "once," if len(recent) == 1 else f"{len(recent)} times in ten minutes, last"
    where = f" in {failure.step}" if failure.step else ""
    down = job.status.state == JobState.RESTARTING or len(recent) >= 3
    yield Finding(
        kind="restarts",
        severity=Finding.CRITICAL if down else Finding.WARNING,
        text=f"The job failed {times} {ago} ago{where}: {failure.message.partition('\n')[0]}",
        cure="It restarts from its last checkpoint, and loses nothing."
        if failure.kind == Failure.OUTAGE
        else "It restarts from its last checkpoint. If a row caused this, it will fail again: "
        "read the traceback.",
    )


def stuck_slots(job: Evidence) -> Iterator[Finding]:
    for slot in job.status.slots:
        if slot.stuck_at:
            yield Finding(
                kind="stuck",
                severity=Finding.CRITICAL,
                text=f"Subtask {slot.subtask} has spent several seconds in {slot.stuck_at}.",
                cure="No row or checkpoint passes until that call returns. Give it a timeout, or "
                "use map_async.",
            )

"""What users are told about a job. It is all that is kept of a job that has ended.

Invariant: its size is bounded, and no configured secret is in it.
"""

import logging
from collections import deque
from collections.abc import Iterable

from tailrace_core.config import Config
from tailrace_core.job_states import ENDED
from tailrace_jobmanager.diagnosis import diagnose
from tailrace_jobmanager.diagnosis.evidence import Circumstances, Evidence
from tailrace_jobmanager.history import History
from tailrace_jobmanager.job_log import JobLog
from tailrace_jobmanager.metrics import JobMetrics
from tailrace_jobmanager.plan import JobPlan
from tailrace_proto.checkpoint_pb2 import Manifest, StepSnapshot
from tailrace_proto.client_pb2 import CheckpointStatus, JobState, JobStatus, Notice
from tailrace_proto.job_pb2 import Failure, LogEntry
from tailrace_proto.worker_pb2 import Restore, SlotMetrics

_NOTICES = 50
_CHECKPOINTS = 100
_LONGEST_TEXT = 20_000
_FAILURES = 16
_CHANGES_A_COPY = 500

_log = logging.getLogger("tailrace.jobmanager")


def stored_bytes(snapshots: Iterable[StepSnapshot]) -> int:
    return sum(len(s.own_state) + sum(file.size for file in s.keyed.files) for s in snapshots)


def _restored(manifest: Manifest) -> CheckpointStatus:
    return CheckpointStatus(
        id=manifest.checkpoint_id,
        state=CheckpointStatus.COMPLETED,
        triggered_ms=manifest.created_ms,
        full_bytes=stored_bytes(manifest.snapshots),
    )


class JobReport:
    def __init__(self, plan: JobPlan, now_ms: int) -> None:
        self.status = JobStatus(
            id=plan.job_id,
            name=plan.graph.name,
            started_ms=plan.submitted_ms or now_ms,
            parallelism=plan.parallelism,
            backend=plan.checkpoints.backend,
            bounded=plan.graph.bounded,
            steps=plan.graph.steps,
        )
        """Less what `snapshot` adds."""
        self.holds_name = plan.durable
        self.now_ms = now_ms
        """The time of the job's latest event."""
        self.key_groups = plan.key_groups
        self.settings = Config(dict(plan.graph.config)).shown()
        self.metrics = JobMetrics()
        self.history = History(plan.graph.steps)
        self.log = JobLog()
        self.failures: deque[tuple[int, Failure]] = deque(maxlen=_FAILURES)
        self.entered_ms: dict[JobState.ValueType, int] = {}
        self._logged_state: JobState.ValueType | None = None
        self._changes = 0
        self.restores = 0
        self.restored: tuple[int, int, bool, str | None] | None = None
        """The latest: the checkpoint's id, when, whether it was a savepoint, and its path."""
        self._origin = plan.record.origin
        self.checkpoints: deque[CheckpointStatus] = deque(
            maxlen=_CHECKPOINTS + plan.checkpoints.retained
        )
        self._settings = plan.checkpoints
        self._redact = plan.redact
        self._folder = plan.folder
        self.retained: tuple[int, ...] = ()
        if plan.restore is not None and plan.record.retained:
            self.status.last_checkpoint.CopyFrom(_restored(plan.restore.manifest))
            self.checkpoints.append(_restored(plan.restore.manifest))
        # Clients skip the numbers that they have had from an earlier JobManager.
        self._first_notice = now_ms if plan.submitted_ms else 1
        for text in plan.notices:
            self.notice(text)

    @property
    def ended(self) -> bool:
        return self.status.state in ENDED

    def notice(self, text: str) -> None:
        notices = self.status.notices
        sequence = notices[-1].sequence + 1 if notices else self._first_notice
        notices.append(Notice(sequence=sequence, text=self.scrub(text)))
        del notices[:-_NOTICES]
        self._write("INFO", text)
        _log.info("%s: %s", self.status.name, notices[-1].text)

    def set_failure(self, failure: Failure) -> None:
        self.status.failure.CopyFrom(failure)
        self.status.failure.message = self.scrub(failure.message)
        self.status.failure.traceback = self.scrub(failure.traceback)
        self.failures.append(
            (self.now_ms, Failure.FromString(self.status.failure.SerializeToString()))
        )
        where = f"In {failure.step}: " if failure.step else ""
        self._write("ERROR", f"{where}{failure.message}\n{failure.traceback}".rstrip())

    def note_state(self) -> None:
        """After each round of changes to `status`."""
        self._changes += 1
        if self._changes % _CHANGES_A_COPY == 0:
            # A message never frees what its fields held before, and a job may run for years.
            self.status = JobStatus.FromString(self.status.SerializeToString())
        if (state := self.status.state) == self._logged_state:
            return
        self._logged_state, self.entered_ms[state] = state, self.now_ms
        self._write("INFO", f"The job is {JobState.Name(state).lower()}.")
        if state != JobState.RUNNING:
            self.metrics.stand_still()
        if self.ended:
            self.log.retire()

    def note_restore(self, restore: Restore) -> None:
        manifest, origin = restore.manifest, self._origin
        foreign = origin is not None and origin.run_id == manifest.run_id
        path = self._folder.checkpoint_url(manifest.checkpoint_id) if restore.data_url else None
        self.restores += 1
        path = origin.url if origin and foreign else path
        self.restored = (manifest.checkpoint_id, self.now_ms, foreign, path)

    def note_savepoint(self, checkpoint_id: int, url: str) -> None:
        self.notice(f"Savepoint written to {url}")
        for checkpoint in self.checkpoints:
            if checkpoint.id == checkpoint_id:
                checkpoint.savepoint_path = url

    def measured(self, subtask: int, metrics: SlotMetrics) -> None:
        self.metrics.report(subtask, metrics)
        if self.status.state == JobState.RUNNING and self.history.is_due(self.now_ms):
            self.history.add(list(self.metrics.totals().values()), self.now_ms)

    def logged(self, subtask: int, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            entry.subtask, entry.text = subtask, self.scrub(entry.text)
            self.log.add(entry, self.now_ms)

    def _write(self, level: str, text: str) -> None:
        self.log.add(LogEntry(time_ms=self.now_ms, level=level, text=self.scrub(text)), self.now_ms)

    def scrub(self, text: str) -> str:
        text = self._redact(text)
        if len(text) > _LONGEST_TEXT:
            return f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
        return text

    def with_path(self, checkpoint: CheckpointStatus) -> CheckpointStatus:
        shown = CheckpointStatus()
        shown.CopyFrom(checkpoint)
        if checkpoint.id in self.retained:
            shown.path = self._folder.checkpoint_url(checkpoint.id)
        return shown

    def snapshot(self, circumstances: Circumstances | None = None) -> JobStatus:
        status = JobStatus()
        status.CopyFrom(self.status)
        if status.HasField("last_checkpoint"):
            status.last_checkpoint.CopyFrom(self.with_path(status.last_checkpoint))
        totals = self.metrics.totals()
        status.metrics.extend(totals[step.id] for step in status.steps if step.id in totals)
        status.counters.update(self.metrics.user_counters())
        status.gauges.update(self.metrics.user_gauges())
        if not self.ended:
            evidence = Evidence(
                status,
                self.metrics.by_step(),
                self.checkpoints,
                self._settings,
                self.history,
                [time_ms for time_ms, _ in self.failures],
                self.now_ms,
                self.key_groups,
                circumstances or Circumstances(),
            )
            status.findings.extend(diagnose(evidence))
        return status

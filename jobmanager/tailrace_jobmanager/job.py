"""The life of one job: deploy, run, checkpoint, restart, end.

Invariant: an attempt is deployed only when the one before has no slot left and no checkpoint
unresolved, so it always starts from the newest checkpoint that exists.
"""

from dataclasses import replace

from tailrace_jobmanager.actions import Outbox, Send
from tailrace_jobmanager.attempt import Attempt
from tailrace_jobmanager.coordinator import Checkpoint, Coordinator
from tailrace_jobmanager.ending import Ending, Outcome
from tailrace_jobmanager.events import Request, RescaleAsked, SavepointAsked
from tailrace_jobmanager.fit import has_new_target, parallelism_refusal
from tailrace_jobmanager.layout import record_url
from tailrace_jobmanager.ledger import Ledger
from tailrace_jobmanager.plan import JobPlan
from tailrace_jobmanager.report import JobReport
from tailrace_jobmanager.requests import Requests, drains, ends_attempt
from tailrace_jobmanager.restore_shares import restore_shares
from tailrace_jobmanager.retention import Retention
from tailrace_jobmanager.savepoints import Savepoint, Savepoints
from tailrace_jobmanager.scheduler import SlotPool
from tailrace_proto.client_pb2 import JobState
from tailrace_proto.job_pb2 import Failure
from tailrace_proto.worker_pb2 import Deploy, Restore, SlotReport, WorkerCommand


class Job:
    def __init__(self, outbox: Outbox, pool: SlotPool, epoch: int, plan: JobPlan) -> None:
        self._outbox = outbox
        self._pool = pool
        self._epoch = epoch
        self.plan = plan
        self.report = JobReport(plan, outbox.now_ms)
        self._ledger = Ledger(outbox, plan)
        self.retention = Retention(outbox, plan, self._ledger, self.report)
        self.checkpoints = Coordinator(outbox, plan, self._ledger, self.retention, self.report)
        self._requests = Requests(outbox, self.report)
        self._savepoints = Savepoints(outbox)
        self.attempt: Attempt | None = None
        self._placement: list[str] = []
        self._used_workers: set[str] = set()
        self._probed_workers: set[str] = set()
        self._deploy_ms = 0
        self._shortage = ""
        self._last: Checkpoint | None = None
        """The completed checkpoint with whose commit the attempt ends."""
        self._rescaled: RescaleAsked | None = None
        self._stopped: Savepoint | None = None
        self._outcome: Outcome | None = None
        self._ending: Ending | None = None

    @property
    def closed(self) -> bool:
        return self._ending is not None and self._ending.done

    @property
    def _rehearsing(self) -> bool:
        """Slots first only check: the old run must not stay resumable with its output changed."""
        restored = (self.plan.restore or Restore()).manifest
        return self._ledger.on_trial and (
            not restored.output_committed or has_new_target(restored, self.plan.graph.steps)
        )

    def reported(self, worker_id: str, report: SlotReport) -> bool:
        """Whether `advance` may now have work. Of a report that all slots send, only one counts."""
        attempt = self.attempt
        if attempt is None or not attempt.owns(worker_id, report.slot):
            return False
        before = attempt.stage, self.checkpoints.stage
        self._take_in(attempt, report)
        is_shown = report.WhichOneof("report") in ("notice", "stuck_at")
        return is_shown or (attempt.stage, self.checkpoints.stage) != before

    def _take_in(self, attempt: Attempt, report: SlotReport) -> None:
        subtask = report.slot.subtask
        self.report.now_ms = self._outbox.now_ms
        match report.WhichOneof("report"):
            case "ready":
                attempt.ready[subtask] = report.ready
            case "acknowledged":
                self.checkpoints.acknowledged(subtask, report.acknowledged)
            case "declined":
                self.checkpoints.declined(subtask, report.declined)
            case "committed":
                attempt.note_commit(subtask, report.committed)
                self.checkpoints.committed(attempt.committed)
            case "checkpoint_wanted":
                self.checkpoints.skip_interval()
            case "drained":
                attempt.drained.add(subtask)
            case "failed":
                attempt.fail(report.failed)
            case "exited":
                exited = report.exited
                attempt.exited(subtask, exited.failure if exited.HasField("failure") else None)
            case "metrics":
                self.report.measured(subtask, report.metrics)
            case "logged":
                self.report.logged(subtask, report.logged.entries)
            case "notice":
                self.report.notice(report.notice)
            case "stuck_at":
                attempt.stuck_at[subtask] = self.report.scrub(report.stuck_at)
                if report.stuck_at:
                    self.report.metrics.stuck(subtask)

    def cancel(self) -> None:
        self._ledger.patient = False
        self._savepoints.abandon()
        self._end(JobState.CANCELED, self.plan.checkpoints.retain_on_cancel)

    def suspend(self) -> None:
        self._outcome = self._outcome or Outcome(JobState.CANCELED, resumable=True, suspended=True)
        self.cancel()

    def asked(self, request: Request) -> None:
        refusal = self._requests.refusal(self.attempt)
        if self._outcome is not None or self.plan.check_only:
            refusal = "The job is ending."
        if isinstance(request, RescaleAsked) and not refusal:
            if request.parallelism == self.report.status.parallelism:
                self._requests.answer(request)
                return
            refusal = self._make_room(request.parallelism)
        if refusal:
            self._requests.answer(request, refusal=refusal)
        else:
            self._requests.add(request)

    def advance(self) -> None:
        """Do all that has become possible."""
        self.report.now_ms = self._outbox.now_ms
        self._ledger.collect()
        if self._ledger.failure is not None and self._outcome is None:
            self._fail(self._ledger.failure)
        if resolved := self.checkpoints.advance():
            self._resolved(resolved)
        if self.attempt is not None and not self.attempt.killed:
            self._run(self.attempt)
        for savepoint in self._savepoints.advance():
            self._savepoint_ended(savepoint)
        if self.attempt is not None and not self.attempt.alive and not self.checkpoints.pending:
            self._attempt_ended(self.attempt)
        if self.attempt is None and self._outcome is None:
            self._deploy()
        if self._outcome is None:
            self.retention.advance(self.checkpoints.resolved_below, self._savepoints.pinned)
        elif self.attempt is None and not self._savepoints.under_way:
            self._close(self._outcome)
        self._ledger.flush()
        self._show()
        self.report.note_state()

    def _deploy(self) -> None:
        if self._savepoints.stopping or not self._outbox.due(self._deploy_ms):
            return
        plan, parallelism = self.plan, self.report.status.parallelism
        placement = self._pool.place(plan.job_id, plan.graph.versions, parallelism, self._placement)
        if placement is None and self._rescaled is not None:
            self._answer_rescale("A TaskManager was lost first. The job keeps its parallelism.")
            self.report.status.parallelism = len(self._placement)
            return self._deploy()
        if placement is None:
            self._pool.release(plan.job_id)
            self._shortage = self._pool.shortage(plan.job_id, plan.graph.versions, parallelism)
            return
        self._placement, self._shortage = placement, ""
        if not self._ledger.has_numbers:
            return
        workers = [self._pool.workers[worker_id] for worker_id in placement]
        number = self._ledger.take_attempt()
        self.attempt = Attempt(self._outbox, self._epoch, plan.job_id, number, workers)
        self.report.metrics.new_attempt(parallelism)
        self._used_workers.update(placement)
        common = Deploy(
            graph=plan.graph,
            run_id=plan.record.run_id,
            parallelism=parallelism,
            key_groups=plan.key_groups,
            data_url="" if plan.checkpoints.in_memory else plan.folder.data_url,
            allow_replay=plan.allow_replay,
            check_only=plan.check_only or self._rehearsing,
        )
        # Once the probe is gone, the record shows a TaskManager that joins later the same thing.
        # A resumed run's probe may go at any time: a former leader may still be deleting it.
        probe_is_gone = plan.durable and (self._probed_workers or plan.record.reserved_attempt)
        probe_url = record_url(plan.folder.job_url) if probe_is_gone else plan.folder.probe_url
        shares = restore_shares(
            self.checkpoints.latest, plan.graph.steps, plan.key_groups, parallelism
        )
        for subtask, (worker_id, share) in enumerate(zip(placement, shares, strict=True)):
            deploy = Deploy(restore=share)
            deploy.MergeFrom(common)
            shown = plan.checkpoints.in_memory or worker_id in self._probed_workers
            deploy.probe_url = "" if shown else probe_url
            self.attempt.send(subtask, deploy=deploy)

    def _run(self, attempt: Attempt) -> None:
        if not attempt.started and attempt.all_ready:
            self._start(attempt)
        if not attempt.started or self.checkpoints.pending:
            return
        if self._last is not None:
            if attempt.committed >= self._last.id:
                attempt.kill()
                self.report.metrics.forget_replayed()
                if self._last.final and not self._savepoints.stopping:
                    self._end(JobState.FINISHED, resumable=False)
            return
        queued = self._requests.queued
        request = queued[0] if queued else None
        if self._ledger.stored.drained or (drains(request) and not attempt.all_drained):
            attempt.drain()
        # A checkpoint amid a drain would hold the last watermark for only part of the job.
        if (attempt.draining and not attempt.all_drained) or not self._ledger.has_numbers:
            return
        if request is not None:
            self.checkpoints.trigger(attempt, queued.popleft(), pause_sources=ends_attempt(request))
            return
        moving = not self._pool.leaving.isdisjoint(w.taskmanager_id for w in attempt.workers)
        if self.checkpoints.is_due(urgent=attempt.all_drained or moving):
            self.checkpoints.trigger(attempt, None, pause_sources=moving)

    def _start(self, attempt: Attempt) -> None:
        if self.plan.check_only:
            self._end(JobState.FINISHED, resumable=False)
            return
        if self._rehearsing:
            attempt.kill()
        self._ledger.claim()
        if self._rescaled is not None:
            self._ledger.change(rescaled_to=self._rescaled.parallelism)
        if not self._ledger.settled:
            return
        attempt.start()
        if self.checkpoints.latest is not None:
            self.report.note_restore(self.checkpoints.latest)
        self.checkpoints.attempt_started()
        if self.plan.durable:
            self.retention.delete_probe()
        self._probed_workers.update(self._placement)
        self._answer_rescale()

    def _resolved(self, checkpoint: Checkpoint) -> None:
        request, attempt = checkpoint.request, checkpoint.attempt
        if checkpoint.failure is not None:
            if request is not None:
                refusal = f"The checkpoint for this request failed. {checkpoint.failure.message}"
                self._requests.answer(request, refusal=refusal)
            if isinstance(request, RescaleAsked) and not attempt.killed:
                self._make_room(len(attempt.workers))
            if drains(request) and attempt.draining:
                attempt.kill()  # Only a restore takes the last watermark back.
            return
        self.plan.restarts.checkpointed(any(ack.source_rows for ack in checkpoint.acks.values()))
        if checkpoint.final or checkpoint.paused:
            self._last = replace(checkpoint, acks={}, manifest=None)
        if isinstance(request, SavepointAsked):
            assert self.checkpoints.latest is not None
            self._savepoints.under_way.append(Savepoint(request, attempt, self.checkpoints.latest))
        elif request is not None:
            self.report.notice(f"Rescaling from {len(attempt.workers)} to {request.parallelism}.")
            self.report.status.parallelism = request.parallelism
            self._rescaled = request
        elif checkpoint.paused and not checkpoint.final:
            self.report.notice(f"A TaskManager is leaving: moving at checkpoint {checkpoint.id}.")

    def _savepoint_ended(self, savepoint: Savepoint) -> None:
        request, drained = savepoint.request, self._ledger.stored.drained
        if self._savepoints.abandoned and not savepoint.written:
            self._requests.answer(request, refusal="The job was ended before it had been saved.")
        elif savepoint.copy is None:
            if request.stop and drained and self._outcome is None:
                self._requests.queued.appendleft(request)
            else:
                refusal = "The job was interrupted before it had committed the savepoint's output."
                self._requests.answer(request, refusal=refusal)
        elif savepoint.copy.failure is not None:
            refusal = f"The savepoint could not be written. {savepoint.copy.failure.message}"
            if request.stop and drained:
                refusal += " The job has drained and stopped, and its last checkpoint is kept."
                self._end(JobState.STOPPED, resumable=True)
            self._requests.answer(request, refusal=refusal)
        else:
            self.report.note_savepoint(savepoint.checkpoint.manifest.checkpoint_id, savepoint.url)
            if request.stop:
                self._stopped = savepoint
                if self._outcome is not None:
                    self._outcome.suspended = False
                self._end(JobState.STOPPED, resumable=not drained)
            else:
                self._requests.answer(request, path=savepoint.url)

    def _attempt_ended(self, attempt: Attempt) -> None:
        self.attempt = self._last = None
        failure = attempt.failure
        if failure is None or self._outcome is not None:
            return
        if not self._ledger.stored.drained:
            self._requests.refuse_queued(f"The job failed first. {failure.message}")
        if len(attempt.workers) == self.report.status.parallelism:
            self._answer_rescale(f"The job failed at its new parallelism. {failure.message}")
        delay_ms = self.plan.restarts.delay_ms(failure, self._outbox.now_ms)
        if delay_ms is None or self.plan.check_only:
            if failure.kind != Failure.FATAL and not self.plan.check_only:
                self.report.notice("The job's restart strategy allows no further restart.")
            self._fail(failure)
            return
        self._deploy_ms = self._outbox.now_ms + delay_ms
        self.report.set_failure(failure)
        self.report.status.restarts += 1
        self.report.notice(f"Restarting: {failure.message}")

    def _make_room(self, parallelism: int) -> str:
        """Hold the slots for a rescale, before the job is disturbed. Returns why it cannot."""
        plan = self.plan
        if refusal := parallelism_refusal(parallelism, plan.key_groups, stored=True):
            return refusal
        needed = max(parallelism, len(self._placement))
        if self._pool.place(plan.job_id, plan.graph.versions, needed, self._placement) is None:
            shortage = self._pool.shortage(plan.job_id, plan.graph.versions, parallelism)
            return f"The job would need {shortage}. Start another TaskManager first."
        return ""

    def _answer_rescale(self, refusal: str = "") -> None:
        if self._rescaled is not None:
            self._requests.answer(self._rescaled, refusal=refusal)
            self._rescaled = None

    def _fail(self, failure: Failure) -> None:
        self.report.set_failure(failure)
        self._ledger.patient = False
        self._end(JobState.FAILED, resumable=True)

    def _end(self, state: JobState.ValueType, resumable: bool) -> None:
        self._outcome = self._outcome or Outcome(state, resumable)
        if self.attempt is not None:
            self.attempt.kill()

    def _close(self, outcome: Outcome) -> None:
        if self._ending is None:
            self._pool.release(self.plan.job_id)
            for worker_id in sorted(self._used_workers & self._pool.workers.keys()):
                command = WorkerCommand(release_job=self.plan.job_id)
                self._outbox.actions.append(Send(worker_id, command))
            parts = (self._ledger, self.retention, self.checkpoints, self.report)
            self._ending = Ending(self._outbox, self.plan, outcome, *parts)
        if self._ending.advance() and not self.report.ended:
            self.report.status.state = outcome.state
            self.report.status.ended_ms = self._outbox.now_ms
            self._requests.refuse_queued("The job ended first.")
            self._answer_rescale("The job ended first.")
            if self._stopped is not None:
                self._requests.answer(self._stopped.request, path=self._stopped.url)

    def _show(self) -> None:
        status, attempt, record = self.report.status, self.attempt, self._ledger.stored
        del status.slots[:]
        status.slots.extend(attempt.slots() if attempt else ())
        self.report.retained = () if record.finished else record.retained
        outage = self._ledger.outage
        status.waiting_for = self.report.scrub(f"its storage: {outage.message}") if outage else ""
        if self.report.ended:
            return
        if self._outcome is not None or self._savepoints.stopping:
            status.state = JobState.ENDING
        elif attempt is not None and attempt.started and not attempt.killed:
            status.state = JobState.RUNNING
        elif self._probed_workers or status.restarts:
            status.state = JobState.RESTARTING
        else:
            status.state = JobState.WAITING if self._shortage else JobState.STARTING
        if self._outcome is None and self._shortage:
            status.waiting_for = self._shortage

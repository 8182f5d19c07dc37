"""Decide which of a job's files may go, and have them deleted in the background.

Invariant: a sweep spares what a retained or pinned checkpoint references, and all that an
unresolved one wrote. A later checkpoint reuses only files of the newest, which is always retained.
"""

from collections.abc import Collection

from tailrace_jobmanager.actions import Delete, Errand, Outbox, Sweep
from tailrace_jobmanager.layout import RunFolder
from tailrace_jobmanager.ledger import Ledger
from tailrace_jobmanager.plan import JobPlan
from tailrace_jobmanager.report import JobReport
from tailrace_proto.job_pb2 import Failure


class Retention:
    def __init__(self, outbox: Outbox, plan: JobPlan, ledger: Ledger, report: JobReport) -> None:
        self._outbox = outbox
        self._plan = plan
        self._ledger = ledger
        self._report = report
        self._complained = False
        self._files = dict(plan.retained_files)
        self._sweep: Errand | None = None
        self._sweep_wanted = bool(plan.record.reserved_attempt or plan.record.discarded_runs)
        self._probe_deletion: Errand | None = None
        self._discard: Errand | None = None
        self._discarding: tuple[str, ...] = ()
        self.borrowed: Collection[tuple[str, int]] = ()
        """The run and id of each checkpoint that a job was started from and still needs."""

    @property
    def busy(self) -> bool:
        errands = (self._sweep, self._discard, self._probe_deletion)
        return any(errand and not errand.done for errand in errands)

    def delete_probe(self) -> None:
        earlier, plan = self._probe_deletion, self._plan
        # A resumed run may have begun on another backend.
        may_exist = not plan.checkpoints.in_memory or plan.record.reserved_attempt
        if may_exist and (earlier is None or earlier.failure):
            probe = Delete(files=(plan.folder.probe_url,))
            self._probe_deletion = self._outbox.perform(plan.job_id, probe)

    def add(self, checkpoint_id: int, files: frozenset[str]) -> None:
        self._files[checkpoint_id] = files

    def want_sweep(self) -> None:
        self._sweep_wanted = True

    def note(self, failure: Failure | None) -> None:
        """How a deletion went. A store that forbids them would otherwise fill up in silence."""
        if failure is not None and not self._complained:
            self._complained = True
            self._report.notice(f"Old checkpoints could not be deleted yet. {failure.message}")

    @property
    def lent(self) -> list[int]:
        """This run's checkpoints that another job needs."""
        return [id_ for run, id_ in self.borrowed if run == self._ledger.wanted.run_id]

    def is_borrowed(self, run_id: str) -> bool:
        return any(run == run_id for run, _ in self.borrowed)

    def advance(self, resolved_below: int, pinned: Collection[int]) -> None:
        """`pinned` are checkpoints that are being copied."""
        if self._plan.check_only or self._ledger.on_trial or not self._ledger.settled:
            return
        if self._discard is not None and self._discard.done:
            self.note(self._discard.failure)
            if self._discard.failure is None:
                left = [r for r in self._ledger.wanted.discarded_runs if r not in self._discarding]
                self._ledger.change(discarded_runs=tuple(left))
            self._discard = None
        if self._sweep is not None:
            if not self._sweep.done:
                return
            self.note(self._sweep.failure)
            self._sweep = None
        record = self._ledger.wanted
        needed = {*record.retained, *pinned, *self.lent}
        kept = {id_: files for id_, files in self._files.items() if id_ in needed}
        if self._sweep_wanted or len(kept) < len(self._files):
            self._files, self._sweep_wanted = kept, False
            files = frozenset[str]().union(*kept.values())
            sweep = Sweep(self._plan.folder, resolved_below, frozenset(kept), files)
            self._sweep = self._outbox.perform(self._plan.job_id, sweep)
            self._discard_earlier_runs()

    def _discard_earlier_runs(self) -> None:
        runs = tuple(run for run in self._ledger.wanted.discarded_runs if not self.is_borrowed(run))
        if runs and self._discard is None:
            folders = tuple(RunFolder(self._plan.folder.job_url, run).url for run in runs)
            self._discard = self._outbox.perform(self._plan.job_id, Delete(folders=folders))
            self._discarding = runs

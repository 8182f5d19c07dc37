"""Watch what the stores hold and what the processes say, and stop at the first thing that is wrong.

Invariant: it knows the input, and works out the rest from what it sees. It reads nothing from the
memory of the code that it judges.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import msgspec

from tailrace_core.manifest import MANIFEST_NAME, read_manifest, stored_files
from tailrace_jobmanager.job_store import decode_record
from tailrace_proto.client_pb2 import JobState
from tests.simulation.job import total_id
from tests.simulation.kernel import kernel
from tests.simulation.output import Output
from tests.simulation.scenario import CHECKPOINTS, JOB, KEY_GROUPS, ROOT, SAVEPOINTS
from tests.simulation.state import group_of
from tests.simulation.taskmanager import SlotProcess

_RECORD_URL = f"{CHECKPOINTS}/{JOB}/_job.json"


@dataclass
class Cut:
    """One checkpoint, as its slots took it."""

    positions: dict[int, int] = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)
    rows: set[int] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    acknowledged: int = 0
    committed: int = 0
    base: int = 0
    closed: bool = False
    held_back: bool = False
    aborted: bool = False
    exists: bool = False


@dataclass
class Attempt:
    run_id: str
    parallelism: int
    ready: int = 0
    unresolved: int = 0


def _attempt_of(slot_id):
    return slot_id.leader_epoch, slot_id.job_id, slot_id.attempt


def require(condition, invariant, detail):
    if not condition:
        kernel.fail(invariant, detail)


class Invariants:
    def __init__(self, world):
        self._world = world
        self._splits = world.scenario.splits
        self._objects = world.bucket.objects
        self._cuts = defaultdict(Cut)
        """By run and id."""
        self._attempts = {}
        self._numbers = defaultdict(dict)
        self._newest = {}
        self._retained = set()
        self._kept_for_user = set()
        self._deleted = set()
        self._deployed_at = 0.0
        self._outputs, self._output_of = {}, {}
        self.deploys = []
        self.record = None
        self.finished = self.drain_asked = False
        self.begin_anew()

    def begin_anew(self):
        self.target = f"{ROOT}/out{len(self._outputs)}"
        self._outputs[self.target] = Output(self._splits)

    # What JobManagers say.

    def commanded(self, command):
        kind, command = command.slot.WhichOneof("command"), command.slot
        if kind is None:
            return
        key = _attempt_of(command.slot)
        if kind == "deploy" and key not in self._attempts:
            self._attempts[key] = Attempt(command.deploy.run_id, command.deploy.parallelism)
            self._deploying(command)
        attempt = self._attempts[key]
        detail = f"a{command.slot.attempt}.{command.slot.subtask}"
        kernel.say("sends", detail, kind, command.trigger.checkpoint_id or "")
        if kind == "start":
            all_ready = attempt.ready == attempt.parallelism
            require(all_ready, "8 stale messages", "Slots are started before they are all ready.")
        elif kind == "trigger":
            cut = self._cuts[attempt.run_id, command.trigger.checkpoint_id]
            cut.base = command.trigger.base_checkpoint_id
        elif kind == "complete":
            self._completing(attempt.run_id, command.complete)
        elif kind == "abort":
            cut = self._cuts[attempt.run_id, command.abort]
            require(not cut.exists, "2 pointer", f"Checkpoint {command.abort} exists: no abort.")
            kernel.reached["path: a checkpoint is aborted"] += not cut.aborted
            cut.aborted = True
        if command.slot.subtask:
            return
        if kind == "trigger":
            id_ = command.trigger.checkpoint_id
            require(not attempt.unresolved, "1 alignment", f"{id_} is a second one in flight.")
            self._rises(attempt.run_id, "checkpoint", id_, command.slot)
            attempt.unresolved = id_
        elif kind in ("complete", "abort"):
            attempt.unresolved = 0

    def _deploying(self, command):
        deploy, restored = command.deploy, command.deploy.restore.manifest
        self.deploys.append(command)
        self._deployed_at = kernel.now
        self._output_of[deploy.run_id] = self._outputs[deploy.graph.steps[-1].location]
        if not self._leads(command.slot):
            kernel.note("path: a former leader deploys")
        elif self.record is not None and self.record.run_id == deploy.run_id:
            self._rises(deploy.run_id, "attempt", command.slot.attempt, command.slot)
            own = restored.checkpoint_id if restored.run_id == deploy.run_id else 0
            if own:
                self._completing(deploy.run_id, own)  # No slot may have been left to tell.
            newest = self._newest.get(deploy.run_id, 0)
            require(own == newest, "5 recovery", f"It restores {own}, and the newest is {newest}.")
        if restored.run_id:
            kernel.note("path: a restore", restored.checkpoint_id)
            changes = {
                "at another parallelism": restored.parallelism != deploy.parallelism,
                "on another backend": restored.backend != deploy.graph.config["state.backend"],
                "of another run": restored.run_id != deploy.run_id,
                "with commits to finish": not self._output_of[deploy.run_id].has(
                    self._cuts[restored.run_id, restored.checkpoint_id].rows
                ),
            }
            kernel.reached.update(f"path: a restore {what}" for what in changes if changes[what])

    def _completing(self, run_id, id_):
        cut = self._cuts[run_id, id_]
        if not cut.exists and self.record is not None and self.record.in_memory:
            self._comes_to_exist(run_id, id_)
        require(cut.exists, "2 pointer", f"{id_} is completed, but the record never listed it.")

    def _comes_to_exist(self, run_id, id_):
        cut = self._cuts[run_id, id_]
        require(not cut.aborted, "2 pointer", f"Checkpoint {id_} exists, though it was aborted.")
        cut.exists, self._newest[run_id] = True, id_
        self._output_of[run_id].checkpointed |= cut.rows
        kernel.reached["path: a checkpoint completes"] += 1

    def _rises(self, run_id, what, number, slot_id):
        if self._leads(slot_id):
            used, epoch = self._numbers[run_id, what], slot_id.leader_epoch
            # One leader's attempts on different TaskManagers leave on streams that keep no order.
            earlier = (n for n, by in used.items() if by != epoch or what != "attempt")
            is_new = number not in used and number > max(earlier, default=0)
            require(is_new, "8 stale messages", f"The {what} number {number} is used again.")
            used[number] = epoch

    def _leads(self, slot_id):
        return self._world.election.epoch in (0, slot_id.leader_epoch)

    # What slots do.

    def deployed(self, slot, epoch):
        require(slot.id.leader_epoch == epoch, "8 stale messages", "A former leader is obeyed.")

    def restored(self, run, counts):
        cut = self._cuts[run.restored_run_id, run.restored_checkpoint_id]
        own = {
            key: count
            for key, count in cut.counts.items()
            if group_of(key) * run.parallelism // KEY_GROUPS == run.subtask
        }
        require(counts == own, "10 restore", f"Subtask {run.subtask} has {counts}, not {own}.")

    def frozen(self, run, id_, counts, closed):
        cut = self._cuts[run.run_id, id_]
        cut.counts.update(counts)
        cut.closed |= closed
        cut.rows.update(map(total_id, counts) if closed else ())

    def last_watermark(self, run, counts):
        read = Counter(row.key for split in self._splits for row in split)
        at_end = all(read[key] == count for key, count in counts.items())
        require(at_end or self.drain_asked, "11 ending", "The last watermark comes too early.")

    def released(self, run_id, split, position):
        kernel.reached["path: a source releases its input"] += 1
        record = self.record
        for id_ in record.retained if record and record.run_id == run_id else ():
            needed = self._cuts[run_id, id_].positions[split]
            detail = f"Checkpoint {id_} needs split {split} from {needed}, not {position}."
            require(record.in_memory or position <= needed, "9 source", detail)

    def reported(self, slot, report):
        kind, deploy = report.WhichOneof("report"), slot.deploy
        if kind != "metrics":
            kernel.say(kind, report.acknowledged.checkpoint_id or report.failed.message)
        if kind == "ready":
            self._attempts[_attempt_of(slot.id)].ready += 1
            if slot.id.subtask == 0 and not deploy.check_only:
                self._prepared(deploy)
        elif kind == "acknowledged":
            self._acknowledged(deploy, report.acknowledged)
        elif kind == "declined":
            kernel.note("path: a slot declines a checkpoint")
        elif kind == "committed":
            cut = self._cuts[deploy.run_id, report.committed]
            cut.committed += 1
            may_wait = cut.held_back or self._world.scenario.sink == "rolling files"
            if cut.committed == deploy.parallelism and not may_wait:
                self._output_of[deploy.run_id].require(cut.rows, "3 commit", "after its commit")

    def _prepared(self, deploy):
        manifest, output = deploy.restore.manifest, self._output_of[deploy.run_id]
        cut = self._cuts[manifest.run_id, manifest.checkpoint_id]
        if not cut.held_back:
            output.require(cut.rows, "3 commit", "after a restore")

    def _acknowledged(self, deploy, ack):
        run_id, id_ = deploy.run_id, ack.checkpoint_id
        cut = self._cuts[run_id, id_]
        base = self._cuts[run_id, cut.base]
        for snapshot in ack.snapshots:
            if snapshot.step_id == "source":
                for state in msgspec.msgpack.decode(snapshot.own_state)["splits"]:
                    cut.positions[int(state["split"]["id"])] = state["split"]["position"]
            for file in snapshot.keyed.files if deploy.data_url else ():
                cut.files.add(url := f"{deploy.data_url}/{file.name}")
                if not file.name.startswith(f"{id_}-"):
                    kernel.reached["path: a checkpoint reuses a file"] += 1
                    require(url in base.files, "6 files", f"{id_} reuses {url}, not of its base.")
        if ack.held_back_by:
            kernel.note("path: output is held back amid a transaction")
            cut.held_back = True
        cut.acknowledged += 1
        if cut.acknowledged == deploy.parallelism:
            rows = [row for n, at in cut.positions.items() for row in self._splits[n][:at]]
            cut.rows.update(row.id for row in rows)
            read = Counter(row.key for row in rows)
            detail = f"At {id_} the sources had read {read}, and the state has {cut.counts}."
            require(read == cut.counts, "1 alignment", detail)

    # What the stores hold.

    def recorded(self, content):
        before = self.record
        self.record = record = content and decode_record(content, "The record")
        self._retained = set()
        if not record:
            require(not before or before.finished, "11 ending", "An unfinished record is deleted.")
            return
        kernel.say("the record is", record)
        run_id = record.run_id
        if not record.in_memory:
            listed, newest = (0, *record.retained)[-1], self._newest.get(run_id, 0)
            require(listed >= newest, "2 pointer", f"The record goes back from {newest}.")
        for id_ in () if record.finished or record.in_memory else record.retained:
            cut = self._cuts[run_id, id_]
            needed = {f"{CHECKPOINTS}/{JOB}/{run_id}/chk-{id_}/{MANIFEST_NAME}", *cut.files}
            self._retained |= needed
            if missing := needed - self._objects.keys():
                invariant = "7 deletion" if missing & self._deleted else "2 pointer"
                kernel.fail(invariant, f"The record lists {id_}, which lacks {sorted(missing)}.")
            if not cut.exists:
                self._comes_to_exist(run_id, id_)
        if record.origin is not None and not (before and before.run_id == run_id):
            self._started_from(record)
        if record.finished and run_id in self._newest:
            cut = self._cuts[run_id, self._newest[run_id]]
            require(cut.closed, "11 ending", "The job is finished with no final checkpoint.")
            self._output_of[run_id].require(cut.rows, "11 ending", "when the job is finished")
            # A record that lands late may finish a run whose output the user has given up.
            self.finished = self._output_of[run_id] is self._outputs[self.target]

    def _started_from(self, record):
        origin, output = record.origin, self._output_of.get(record.run_id)
        cut = self._cuts[origin.run_id, origin.checkpoint_id]
        self._kept_for_user |= self._needs(origin.url)
        if output is not None:
            ahead = output.rows.keys() - cut.rows
            require(not ahead, "5 recovery", f"A run starts behind the rows {sorted(ahead)}.")

    def stored(self, url, content, before):
        folder, _, name = url.rpartition("/")
        if url == _RECORD_URL:
            if b"run_id" in content:
                self.recorded(content)
        elif folder in self._outputs:
            if not name.startswith(".") and content != before:
                lines = content.decode().splitlines()[1:]
                self._outputs[folder].add([tuple(map(int, line.split(","))) for line in lines])
        elif name.endswith(".sst"):
            require(before in (None, content), "6 files", f"{url} is overwritten.")

    def applied(self, table, rows):
        self._outputs[table].add(rows)
        self._outputs[table].require_whole_transactions()

    def deleted(self, url, caller):
        self._deleted.add(url)
        folder, _, name = url.rpartition("/")
        if url == _RECORD_URL and self._world.scenario.cluster != "standby":
            self.recorded(None)
        if url in self._retained:
            closed = self._cuts[self.record.run_id, self.record.retained[-1]].closed
            kernel.fail("11 ending" if closed else "7 deletion", f"{url} is still needed.")
        shared = name.endswith((".sst", MANIFEST_NAME))
        require(not (shared and isinstance(caller, SlotProcess)), "7 deletion", f"A slot: {url}")
        require(url not in self._kept_for_user, "6 files", f"{url} is the user's to delete.")
        is_output = folder in self._outputs and not name.startswith(".")
        require(not is_output, "exactly once", f"{url} is deleted.")

    def _needs(self, url):
        """The manifest in a folder, and all that it leads to."""
        if f"{url}/{MANIFEST_NAME}" not in self._objects:
            return {f"{url}/{MANIFEST_NAME}"}
        manifest, data_url = read_manifest(SimpleNamespace(read=self._objects.get), url)
        return {f"{url}/{MANIFEST_NAME}", *(f"{data_url}/{f.name}" for f in stored_files(manifest))}

    # What the user is told.

    def promised(self, url):
        """Returns whether the savepoint is of the output that is now being written."""
        needed = self._needs(url)
        whole = all(each in self._objects and each.startswith(f"{url}/") for each in needed)
        require(whole, "6 files", f"The savepoint needs {sorted(needed)}.")
        self._kept_for_user |= needed
        return self._output_of[url.split("-")[-2]] is self._outputs[self.target]

    def ended(self, status):
        require(self.finished or status.state != JobState.FINISHED, "11 ending", "Not recorded.")
        if self._world.faults.calm_from < self._deployed_at >= status.started_ms / 1000:
            kernel.reached["path: storage is checked for leftovers"] += 1
            run_id = self.deploys[-1].deploy.run_id
            left = {url for url in self._objects if run_id in url and SAVEPOINTS not in url}
            left = {url for url in left if "/part-" not in url} - self._retained
            if not self.finished:
                left = {url for url in left if not url.endswith((".staged", ".arrow"))}
            require(not left - self._kept_for_user, "no leak", f"Left behind: {sorted(left)}")

    def at_the_end(self):
        self._outputs[self.target].require_complete(self.drain_asked)

"""Drive the JobManager's state machines through the events that a test chooses, in its order.

Random orders and faults, with real slots and the invariants checked, are in `tests/simulation`.
"""

import io
import itertools
from collections import defaultdict, deque
from functools import partial

from tailrace_core.config import Config
from tailrace_core.manifest import read_manifest, stored_files
from tailrace_core.storage import FileInfo, join_url
from tailrace_jobmanager import events
from tailrace_jobmanager.actions import Disconnect, Perform, Reply, Send
from tailrace_jobmanager.admission import make_plan
from tailrace_jobmanager.cluster import Cluster
from tailrace_jobmanager.custody import Custody
from tailrace_jobmanager.job_files import JobFiles
from tailrace_jobmanager.layout import RunFolder
from tailrace_jobmanager.resume import Submission
from tailrace_proto.worker_pb2 import Drained, Register
from tests.jobmanager.model import VERSIONS, ModelSlot, submission

INTERVAL_MS = 10_000
_FOR_EVER_MS = 10**12


class MemoryStorage:
    def __init__(self):
        self.files = {}

    def read(self, url):
        if url not in self.files:
            raise FileNotFoundError(url)
        return self.files[url]

    def write(self, url, data):
        self.files[url] = data

    def open_read(self, url):
        return io.BytesIO(self.read(url))

    def open_write(self, url):
        file = io.BytesIO()
        file.write = lambda data: self.write(url, self.files.get(url, b"") + data)
        return file

    def under(self, url):
        return {path for path in self.files if path.startswith(f"{url}/")}

    def list(self, url):
        names = {path[len(url) + 1 :].partition("/")[:2] for path in self.under(url)}
        return [FileInfo(join_url(url, name), 0, 0, bool(slash)) for name, slash in sorted(names)]

    def delete(self, urls):
        for url in urls:
            self.files.pop(url, None)

    def delete_tree(self, url):
        self.delete(self.under(url))


class MemoryJobStore:
    def __init__(self):
        self.record = None

    def compare_and_set(self, expected, new):
        assert self.record in (expected, new)
        self.record = new

    def release(self):
        pass


class ScriptedCluster:
    def __init__(self):
        self.now_ms = 1_000_000
        self.storage = MemoryStorage()
        self.stores = defaultdict(MemoryJobStore)
        self.slots = []
        self.replies = {}
        self.delays = lambda work: False
        """Which work `settle` leaves undone."""
        self.fails = lambda work: None
        self.ignores = lambda slot, command: False
        self._ids = itertools.count(1)
        self.restart_jobmanager()

    def restart_jobmanager(self, heartbeat_timeout_ms=_FOR_EVER_MS):
        self.cluster = Cluster(self.now_ms, heartbeat_timeout_ms // 4, heartbeat_timeout_ms)
        self.work = []
        self.commands = defaultdict(deque)
        self.disconnected = []
        self.live_slots = {}
        self.files = {}

    def post(self, event):
        for action in self.cluster.handle(event, self.now_ms):
            match action:
                case Perform():
                    self.work.append(action)
                case Send(worker_id, command) if command.HasField("slot"):
                    self.commands[worker_id].append(command.slot)
                case Disconnect(worker_id):
                    self.disconnected.append(worker_id)
                case Reply():
                    assert action.request_id not in self.replies
                    self.replies[action.request_id] = action

    def join(self, name, slots=2, versions=VERSIONS):
        self.post(
            events.WorkerJoined(Register(taskmanager_id=name, slots=slots, versions=versions))
        )

    def leave(self, name):
        self.commands.pop(name, None)
        self.live_slots = {k: s for k, s in self.live_slots.items() if s.worker != name}
        self.post(events.WorkerLeft(name))

    def submit(self, name="job", config=None, **options):
        request = submission(name, {"state.checkpoints.dir": "/c", **(config or {})}, **options)
        number, store = next(self._ids), self.stores[name]
        stored = None if request.transient else store.record
        read = partial(read_manifest, self.storage)
        plan = make_plan(
            Submission(request, f"j{number}", f"r{number}", f"/c/{name}", stored, read),
            Config(dict(request.graph.config)),
        )
        self.files[plan.job_id] = JobFiles(self.storage, store, stored, Custody())
        self.post(events.JobAdmitted(plan))
        return plan.job_id

    def run(self, name="job", config=None, checkpoints=0, **options):
        job = self.submit(name, config, **options)
        self.settle()
        self.wait(checkpoints * INTERVAL_MS)
        return job

    def ask(self, kind, job, *arguments, **options):
        """Returns what gives the reply, or None while there is none."""
        request_id = next(self._ids)
        self.post(kind(job, request_id, *arguments, **options))
        return partial(self.replies.get, request_id)

    def savepoint(self, job, **options):
        reply = self.ask(events.SavepointAsked, job, "/s", **options)
        self.settle()
        return reply()

    def cancel(self, job):
        self.post(events.CancelAsked(job))
        self.settle()

    def status(self, job):
        return self.cluster.find(job).snapshot()

    def notices(self, job):
        return " ".join(notice.text for notice in self.status(job).notices)

    def report(self, slot, **report):
        self.post(events.WorkerHeard(slot.worker, slot.report(**report)))

    def end_input(self):
        for slot in list(self.live_slots.values()):
            self.report(slot, drained=Drained())

    def deliver(self, worker_id):
        command = self.commands[worker_id].popleft()
        key = command.slot.SerializeToString()
        if command.HasField("deploy"):
            slot = self.live_slots[key] = ModelSlot(
                command.slot, command.deploy, self.storage.write
            )
            slot.worker = worker_id
            self.slots.append(slot)
        slot = self.live_slots.pop(key) if command.HasField("kill") else self.live_slots[key]
        if not self.ignores(slot, command):
            for report in slot.answer(command):
                self.post(events.WorkerHeard(worker_id, report))

    def perform(self, action, failure=None, happens=True):
        self.work = [other for other in self.work if other is not action]
        if happens:
            failure = self.files[action.job_id].perform(action.work) or failure
        self.post(events.WorkDone(action.work_id, failure))

    def settle(self):
        while True:
            if worker_id := next((w for w, queue in self.commands.items() if queue), None):
                self.deliver(worker_id)
            elif action := next((a for a in self.work if not self.delays(a.work)), None):
                failure = self.fails(action.work)
                self.perform(action, failure, happens=failure is None)
            else:
                return

    def wait(self, duration_ms):
        end_ms = self.now_ms + duration_ms
        self.settle()
        while self.cluster.wake_ms is not None and self.cluster.wake_ms <= end_ms:
            self.tick()
            self.settle()
        self.now_ms = end_ms

    def tick(self):
        self.now_ms = max(self.now_ms, self.cluster.wake_ms)
        self.post(events.TimePassed())

    def referenced(self):
        """All that the stored record of "job" leads to."""
        record, urls = self.stores["job"].record, set()
        for id_ in () if record is None or record.finished else record.retained:
            folder = RunFolder("/c/job", record.run_id).checkpoint_url(id_)
            manifest, data_url = read_manifest(self.storage, folder)
            urls.add(join_url(folder, "_metadata"))
            urls.update(join_url(data_url, file.name) for file in stored_files(manifest))
        return urls


def kinds(slot):
    return [command.WhichOneof("command") for command in slot.commands]


def is_a(kind):
    return lambda work: isinstance(work, kind)


def failing(kind, failure):
    return lambda work: failure if isinstance(work, kind) else None


def ignoring(kind):
    return lambda slot, command: command.HasField(kind)

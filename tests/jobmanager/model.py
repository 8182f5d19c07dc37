"""A job and its slots, as far as a JobManager can tell.

The slots keep to the protocol: each checkpoint reuses some files of its base and uploads one more.
"""

import secrets

import xxhash

from tailrace_core.storage import join_url
from tailrace_proto.checkpoint_pb2 import KeyedSnapshot, StepSnapshot, StoredFile
from tailrace_proto.client_pb2 import SubmitRequest
from tailrace_proto.job_pb2 import Failure, JobGraph, StepInfo, StepMetrics, Versions
from tailrace_proto.worker_pb2 import (
    Acknowledged,
    Drained,
    Exited,
    Ready,
    SlotMetrics,
    SlotReport,
)

VERSIONS = Versions(python="3.14", polars="2.2.0", tailrace="0.1.0")
ROWS_PER_CHECKPOINT = 10


def outage(message="a peer went away"):
    return Failure(kind=Failure.OUTAGE, message=message)


def user_code(message="ZeroDivisionError"):
    return Failure(kind=Failure.USER_CODE, message=message)


def fatal(message="line 3 cannot be read"):
    return Failure(kind=Failure.FATAL, message=message)


def steps(source="in.csv", sink="out/", signature="count by k"):
    return [
        StepInfo(id="source", name="source", kind=StepInfo.SOURCE, location=source),
        StepInfo(id="agg", name="agg", state_signature=signature),
        StepInfo(id="sink", name="sink", kind=StepInfo.SINK, location=sink),
    ]


def submission(name="job", config=None, step_list=None, versions=VERSIONS, **options):
    config = {key: str(value) for key, value in (config or {}).items()}
    graph = JobGraph(name=name, steps=step_list or steps(), config=config, versions=versions)
    return SubmitRequest(graph=graph, **options)


class ModelSlot:
    def __init__(self, slot_id, deploy, write):
        self.id = slot_id
        self.deploy = deploy
        self.commands = []
        self.rows = 0
        self.file_bytes = 8
        self._write = write
        self._files = {}
        restored = deploy.restore.manifest
        if restored.run_id == deploy.run_id:
            own = [s for s in restored.snapshots if s.subtask == slot_id.subtask]
            self._files[restored.checkpoint_id] = [f for s in own for f in s.keyed.files]

    def report(self, **report):
        return SlotReport(slot=self.id, **report)

    def answer(self, command):
        self.commands.append(command)
        match command.WhichOneof("command"):
            case "deploy":
                ready = Ready(data_address=f"slot-{self.id.subtask}", pid=100 + self.id.subtask)
                return [self.report(ready=ready)]
            case "trigger":
                return [self.report(acknowledged=self._snapshot(command.trigger))]
            case "complete":
                metrics = SlotMetrics(steps=self._metrics())
                return [self.report(metrics=metrics), self.report(committed=command.complete)]
            case "drain":
                return [self.report(drained=Drained())]
            case "kill":
                return [self.report(exited=Exited())]
        return []

    def _metrics(self):
        return [StepMetrics(step_id="source", rows_out=self.rows)]

    def _snapshot(self, trigger):
        self.rows += ROWS_PER_CHECKPOINT
        content = secrets.token_bytes(self.file_bytes)
        file = StoredFile(
            name=f"{trigger.checkpoint_id}-{secrets.token_hex(6)}.sst",
            size=len(content),
            checksum=xxhash.xxh3_128_hexdigest(content),
        )
        files = [file]
        if self.deploy.data_url:
            self._write(join_url(self.deploy.data_url, file.name), content)
            base = self._files.get(trigger.base_checkpoint_id, [])
            files = [*(f for f in base if not f.HasField("content")), file][-4:]
        else:
            file.content = content
        self._files[trigger.checkpoint_id] = files
        snapshot = StepSnapshot(
            step_id="agg", subtask=self.id.subtask, keyed=KeyedSnapshot(files=files)
        )
        return Acknowledged(
            checkpoint_id=trigger.checkpoint_id,
            snapshots=[snapshot],
            uploaded_bytes=len(content),
            source_rows=self.rows,
            metrics=self._metrics(),
        )

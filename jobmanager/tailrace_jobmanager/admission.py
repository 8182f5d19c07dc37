"""Turn a submitted job into a plan, reading what its earlier runs left. The call blocks.

Invariant: the job's name is locked before its record is read, and a refused job changes nothing.
"""

import secrets
import time
from dataclasses import replace
from functools import partial

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, RestoreError
from tailrace_core.manifest import manifest_folder, read_manifest
from tailrace_core.storage import Storage, absolute_url, join_url
from tailrace_core.units import format_size
from tailrace_jobmanager import temporary
from tailrace_jobmanager.custody import Custody
from tailrace_jobmanager.fenced_store import FencedJobStore
from tailrace_jobmanager.fit import parallelism_refusal
from tailrace_jobmanager.job_files import JobFiles
from tailrace_jobmanager.job_store import FileJobStore, JobStore
from tailrace_jobmanager.layout import RunFolder, safe_name
from tailrace_jobmanager.plan import JobPlan
from tailrace_jobmanager.record import JobRecord
from tailrace_jobmanager.restarts import restart_strategy
from tailrace_jobmanager.resume import Beginning, Submission
from tailrace_jobmanager.settings import CheckpointSettings
from tailrace_jobmanager.stored_jobs import StoredJob
from tailrace_proto.client_pb2 import SubmitRequest
from tailrace_proto.job_pb2 import JobGraph

_LONGEST_NAME = 1_000


class AlreadyFinished(Exception):
    """The last JobManager died while it was clearing up after the job."""


def checkpoints_url(config: Config) -> str:
    return absolute_url(config[options.CHECKPOINTS_DIR] or in_own_folder(config, "checkpoints"))


def savepoints_url(config: Config) -> str:
    if directory := config[options.SAVEPOINTS_DIR]:
        return absolute_url(directory)
    if options.CHECKPOINTS_DIR in config:
        return join_url(checkpoints_url(config), "savepoints")
    return absolute_url(in_own_folder(config, "savepoints"))


def already_running(name: str, where: str) -> ClusterError:
    return ClusterError(
        f"A job named {name!r} is already running {where}. Wait for it to end, cancel it, or give "
        "this one another name."
    )


def admit(request: SubmitRequest, cluster: Config, custody: Custody) -> tuple[JobPlan, JobFiles]:
    """Raises TailraceError to refuse the job."""
    if len(request.graph.name) > _LONGEST_NAME:
        raise ClusterError(f"A job's name may have {_LONGEST_NAME:,} characters. Shorten it.")
    jobs = None if request.check_only or request.transient else custody.jobs
    # Without the cluster's settings, which may have changed when it is next read.
    as_submitted = request.SerializeToString() if jobs else b""
    with _Admission(request, cluster, custody) as admission:
        plan = admission.plan(secrets.token_hex(8), admission.config)
        plan = replace(plan, record=replace(plan.record, rescaled_to=0), stored=jobs is not None)
        if jobs is not None:
            now_ms, url = time.time_ns() // 1_000_000, admission.job_url
            job = StoredJob(plan.job_id, request.graph.name, now_ms, url, admission.writer)
            if origin := plan.record.origin:
                job = replace(job, origin_run=origin.run_id, origin_checkpoint=origin.checkpoint_id)
            jobs.add(job, as_submitted)
        return plan, admission.files()


def readmit(job: StoredJob, cluster: Config, custody: Custody) -> tuple[JobPlan, JobFiles]:
    """Raises RestoreError if the job cannot go on, and another TailraceError if it may later."""
    assert custody.jobs is not None
    request = custody.jobs.request(job)
    with _Admission(request, cluster, custody) as admission:
        config, record = admission.config, admission.record
        if admission.job_url != job.job_url:
            raise ClusterError(
                f"Its checkpoints are in {job.job_url}, but this JobManager has another "
                "state.checkpoints.dir. Set that back, or cancel the job and run it with -s."
            )
        if record is not None and record.writer == job.id:
            _check_resumable(record)
            # They have had their effect. Repeated, they would throw the job's progress away.
            request.fresh, request.restore_from = False, ""
            config = config.merged(Config({options.PARALLELISM.key: record.rescaled_to or None}))
        elif admission.writer != job.replaces:
            raise RestoreError(f"Another run has used {job.job_url} since. It is left as it is.")
        plan = admission.plan(job.id, config)
        if admission.writer != job.id:
            plan = replace(plan, record=replace(plan.record, rescaled_to=0))
        notices = ("The job was taken over from an earlier JobManager.", *plan.notices)
        plan = replace(plan, stored=True, submitted_ms=job.submitted_ms, notices=notices)
        return plan, admission.files()


def blank_plan(job: StoredJob) -> JobPlan:
    """Enough to report on a job whose graph has not been read."""
    request = SubmitRequest(graph=JobGraph(name=job.name))
    read = partial(read_manifest, Storage(Config()))
    return make_plan(Submission(request, job.id, job.id, job.job_url, None, read), Config())


def _check_resumable(record: JobRecord) -> None:
    if record.finished:
        raise AlreadyFinished
    if record.in_memory:
        raise RestoreError(
            "The job's checkpoints were in the memory of a JobManager that is gone. Run it again "
            "from the beginning. The rocksdb and filesystem backends outlive their JobManager."
        )


class _Admission:
    """Entered, it holds the job's name and has read its record. An error gives the name up."""

    def __init__(self, request: SubmitRequest, cluster: Config, custody: Custody) -> None:
        self._request = request
        self._custody = custody
        self._cluster_id = cluster[options.CLUSTER_ID]
        self.config = _job_config(request.graph, cluster)
        if request.restore_from:
            request.restore_from = manifest_folder(request.restore_from)
        self._storage = storage = Storage(self.config)
        self.job_url = url = join_url(checkpoints_url(self.config), safe_name(request.graph.name))
        self._store: JobStore = FileJobStore(storage, url)
        if custody.term is not None:
            self._store = FencedJobStore(custody.term, self._cluster_id, storage, url)

    def __enter__(self) -> _Admission:
        request = self._request
        if not (request.check_only or request.transient or self._store.acquire()):
            where = f"in another process, with its checkpoints in {self.job_url}"
            raise already_running(request.graph.name, where)
        try:
            self.record = None if request.transient else self._store.read()
        except BaseException:
            self._store.release()
            raise
        self.writer = self.record.writer if self.record else ""
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._store.release()

    def plan(self, job_id: str, config: Config) -> JobPlan:
        request, read = self._request, partial(read_manifest, self._storage)
        request.graph.config.clear()
        request.graph.config.update(config.to_wire())
        run_id = secrets.token_hex(16)
        plan = make_plan(
            Submission(request, job_id, run_id, self.job_url, self.record, read), config
        )
        if not plan.checkpoints.in_memory:
            if request.check_only or request.transient:
                plan = self._hold_temporary_folder(plan)
            self._storage.write(plan.folder.probe_url, b"")
        return plan

    def _hold_temporary_folder(self, plan: JobPlan) -> JobPlan:
        term, directory = self._custody.term, plan.folder.job_url
        owner = self._cluster_id, term.epoch if term else None
        temporary.remove_abandoned(self._storage, directory, *owner)
        folder = RunFolder(directory, temporary.folder_name(plan.job_id, *owner))
        if term is None:
            self._store = FileJobStore(self._storage, folder.url)
            while not self._store.acquire():
                time.sleep(0.01)  # Another JobManager is looking whether it is abandoned.
        return replace(plan, folder=folder)

    def files(self) -> JobFiles:
        return JobFiles(self._storage, self._store, self.record, self._custody)


def _job_config(graph: JobGraph, cluster: Config) -> Config:
    # Whether a job must survive its JobManager is for the cluster to say.
    availability = Config({options.HIGH_AVAILABILITY.key: cluster[options.HIGH_AVAILABILITY]})
    config = cluster.merged(Config(dict(graph.config))).merged(availability)
    limit = cluster[options.MAX_REQUEST_SIZE]
    if config.backend == "memory" and config[options.MEMORY_MAX_SIZE] > limit:
        raise ClusterError(
            f"{options.MEMORY_MAX_SIZE.key} is above the {format_size(limit)} that the JobManager "
            f"accepts at once ({options.MAX_REQUEST_SIZE.key}). Lower it, or use RocksDB."
        )
    return config


def make_plan(submission: Submission, config: Config) -> JobPlan:
    request, job_id = submission.request, submission.job_id
    beginning = submission.beginning()
    key_groups = _key_groups(beginning, config)
    folder = RunFolder(submission.job_url, beginning.record.run_id)
    if request.check_only or request.transient:
        # One folder that no other job shares, so that deleting it leaves nothing.
        folder = RunFolder(checkpoints_url(config), temporary.folder_name(job_id))
    origin = beginning.record.origin
    return JobPlan(
        job_id=job_id,
        graph=request.graph,
        parallelism=config[options.PARALLELISM],
        key_groups=key_groups,
        checkpoints=CheckpointSettings.of(config),
        restarts=restart_strategy(config, job_id),
        folder=folder,
        savepoints_url=savepoints_url(config),
        record=beginning.record,
        redact=config.redact,
        restore=beginning.restore,
        retained_files=beginning.retained_files,
        on_trial=beginning.on_trial,
        allow_replay=request.allow_replay or (origin is not None and origin.allow_replay),
        check_only=request.check_only,
        transient=request.transient,
        notices=tuple(beginning.notices),
        script=request.script,
    )


def _key_groups(beginning: Beginning, config: Config) -> int:
    restore, configured = beginning.restore, config[options.MAX_PARALLELISM]
    key_groups = restore.manifest.key_groups if restore else configured
    if options.MAX_PARALLELISM in config and key_groups != configured:
        beginning.notices.append(
            f"pipeline.max-parallelism has no effect: the stored state has {key_groups} key groups."
        )
    parallelism = config[options.PARALLELISM]
    if refusal := parallelism_refusal(parallelism, key_groups, stored=restore is not None):
        raise RestoreError(refusal)
    return key_groups


def in_own_folder(config: Config, name: str) -> str:
    return join_url(config[options.JOBMANAGER_DIR] or ".tailrace", name)

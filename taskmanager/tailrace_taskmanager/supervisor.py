"""A TaskManager: stay attached to the JobManager, and relay between it and the slots.

Invariant: no slot outlives the registration under which it was deployed, and this process runs
no user code, so that nothing can starve its heartbeat.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import grpc

from tailrace_core import options, rpc
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, ConfigError, OutageError, TailraceError
from tailrace_core.ha.leaders import Leaders
from tailrace_core.tls import Tls
from tailrace_core.versions import current_versions
from tailrace_proto.worker_pb2 import (
    Register,
    Registered,
    SlotCommand,
    SlotId,
    SlotReport,
    WorkerCommand,
    WorkerMessage,
)
from tailrace_proto.worker_pb2_grpc import WorkersStub
from tailrace_taskmanager import local_folders
from tailrace_taskmanager.forks import Forks
from tailrace_taskmanager.local_folders import LocalFolders
from tailrace_taskmanager.memory_guard import guard_memory, slots_memory_limit, vitals
from tailrace_taskmanager.slot_settings import SlotSettings
from tailrace_taskmanager.supervised_slot import SupervisedSlot
from tailrace_taskmanager.template import Template

log = logging.getLogger(__name__)

_ANY_NUMBER_OF_SLOTS = 32_768
_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 0.5
_ASK_FOR_LEADER_EVERY_S = 0.5
_WRONG_TOKEN = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
_REFUSED = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)

_SlotKey = tuple[str, int, int]


def _key(slot: SlotId) -> _SlotKey:
    return slot.job_id, slot.attempt, slot.subtask


class Supervisor:
    """With `slots=None` it has as many as a job asks for, and they share the memory."""

    def __init__(self, config: Config, token: str, folders: LocalFolders, slots: int | None):
        self.id = f"tm-{secrets.token_hex(4)}"
        self._config = config
        self._token = token
        self._folders = folders
        self._slot_count = slots
        self._slots: dict[_SlotKey, SupervisedSlot] = {}
        self._jobs_with_files: set[str] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._outbox: asyncio.Queue[WorkerMessage] = asyncio.Queue()
        self._tls = Tls.of(config)
        self._attached = False
        self._advice = ""
        self._dismissed = asyncio.Event()
        """Nothing more will be deployed under this registration."""

    async def run(self, addresses: str | None, template: Template) -> None:
        """Serve until cancelled. Raises ClusterError if the JobManager refuses for good.

        With no addresses, the high-availability store says where the JobManager is.
        """
        if self._tls is not None:
            self._tls.server_credentials()  # Found out now, a bad file costs no job anything.
        self._set_attached(False)  # A killed predecessor leaves its ready file behind.
        self._forks = Forks(template)
        self._in_background(asyncio.to_thread(self._folders.sweep))
        guard = asyncio.create_task(guard_memory(self._slots.values(), self._config))
        try:
            with closing(Leaders(addresses, self._config, self._token)) as self._leaders:
                await self._stay_attached()
        finally:
            guard.cancel()
            await self._release_all_jobs()
            await self._forks.close()
            await asyncio.gather(*self._chores)
            self._set_attached(False)

    async def drain(self) -> None:
        """Have each job take a checkpoint and leave. Returns when no slot is left, or in time."""
        if not (self._attached and self._slots):
            return
        log.info("Leaving, once the jobs here have taken a checkpoint.")
        self._outbox.put_nowait(WorkerMessage(leaving=True))
        try:
            async with asyncio.timeout(self._config[options.DRAIN_TIMEOUT] / 1000):
                await self._dismissed.wait()
                while self._slots:
                    await asyncio.wait([slot.ended for slot in self._slots.values()])
        except TimeoutError:
            log.warning("%s has passed. Leaving now.", options.DRAIN_TIMEOUT.key)

    async def _stay_attached(self) -> None:
        delay, last_said = _FIRST_RETRY_S, ""
        while True:
            advice = ""
            try:
                candidates = await asyncio.to_thread(self._leaders.candidates)
            except OutageError as error:
                candidates, advice = [], f" {error}"
            for address in candidates:
                self._advice = ""
                reason = await self._attach_while_leader(address)
                advice = advice or self._advice
                if self._attached:
                    log.info("Lost the JobManager at %s (%s). Ending all slots.", address, reason)
                    self._set_attached(False)
                    delay, last_said, advice = _FIRST_RETRY_S, "", ""
                    await self._release_all_jobs()
                    self._dismissed.set()
                    break
            if last_said != (waiting := f"Waiting for the JobManager at {self._leaders}.{advice}"):
                log.info("%s", last_said := waiting)
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_RETRY_S)

    async def _attach_while_leader(self, address: str) -> str:
        """A frozen leader keeps its connections open, so its successor shows only in the store."""
        tasks = [asyncio.create_task(self._attach(address))]
        if self._config.highly_available:
            tasks.append(asyncio.create_task(self._until_replaced(address)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _until_replaced(self, address: str) -> str:
        while True:
            await asyncio.sleep(_ASK_FOR_LEADER_EVERY_S)
            with suppress(TailraceError):
                if await asyncio.to_thread(self._leaders.published) not in (address, None):
                    return "another was elected"

    async def _attach(self, address: str) -> str:
        """Serve one registration, and return why it ended."""
        self._outbox = asyncio.Queue()
        self._outbox.put_nowait(WorkerMessage(register=self._registration()))
        self._dismissed.clear()
        async with rpc.aio_channel(address, self._tls) as channel:
            call = WorkersStub(channel).Attach(metadata=rpc.credentials(self._token))
            helpers = [asyncio.create_task(self._send_all(call))]
            terms = Registered(heartbeat_timeout_ms=self._config[options.HEARTBEAT_TIMEOUT])
            try:
                while True:
                    async with asyncio.timeout(terms.heartbeat_timeout_ms / 1000):
                        command = await call.read()
                    if not isinstance(command, WorkerCommand):
                        return "it closed the connection"
                    if command.HasField("registered"):
                        terms = command.registered
                        self._set_attached(True)
                        helpers.append(asyncio.create_task(self._beat(terms)))
                        log.info("TaskManager %s is attached to %s.", self.id, address)
                    elif command.HasField("release_job"):
                        self._in_background(self._release_job(command.release_job))
                    elif command.leave:
                        self._dismissed.set()
                    elif command.HasField("slot"):
                        self._obey(command.slot, terms.leader_epoch)
            except TimeoutError:
                return "its heartbeat stopped"
            except grpc.aio.AioRpcError as error:
                _raise_if_final(error, address)
                if not self._leaders.note_refusal(error):
                    self._advice = rpc.tls_advice(error, self._tls)
                return "the connection broke"
            finally:
                for helper in helpers:
                    helper.cancel()
                # A write that failed has the same cause as the read that ended the loop.
                await asyncio.gather(*helpers, return_exceptions=True)

    def _set_attached(self, attached: bool) -> None:
        self._attached = attached
        if (path := self._config[options.READY_FILE]) is None:
            return
        try:
            if attached:
                Path(path).touch()
            else:
                Path(path).unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write {path}: {error.strerror}. Set {options.READY_FILE.key} to a file "
                "in a folder that this user can write to."
            ) from None

    def _registration(self) -> Register:
        return Register(
            taskmanager_id=self.id,
            host=self._config[options.TASKMANAGER_HOST],
            pid=os.getpid(),
            slots=self._slot_count or _ANY_NUMBER_OF_SLOTS,
            versions=current_versions(),
        )

    async def _send_all(
        self, call: grpc.aio.StreamStreamCall[WorkerMessage, WorkerCommand]
    ) -> None:
        while True:
            await call.write(await self._outbox.get())

    async def _beat(self, terms: Registered) -> None:
        limit = slots_memory_limit(self._config)
        while True:
            self._outbox.put_nowait(WorkerMessage(heartbeat=vitals(self._slots.values(), limit)))
            await asyncio.sleep(terms.heartbeat_interval_ms / 1000)

    def _obey(self, command: SlotCommand, leader_epoch: int) -> None:
        if command.slot.leader_epoch != leader_epoch:
            return
        key = _key(command.slot)
        if slot := self._slots.get(key):
            if command.HasField("kill"):
                slot.kill()
            elif not command.HasField("deploy"):
                slot.send(command)
        elif command.HasField("deploy"):
            job_id = command.slot.job_id
            self._jobs_with_files.add(job_id)
            make_settings = partial(self._slot_settings, job_id, command.deploy.parallelism)
            slot = SupervisedSlot(command, make_settings, self._forks, self._report)
            slot.ended.add_done_callback(lambda _: self._slots.pop(key))
            self._slots[key] = slot

    def _slot_settings(self, job_id: str, parallelism: int) -> SlotSettings:
        job_dir = self._folders.job(job_id)
        job_dir.mkdir(mode=0o700, exist_ok=True)
        return SlotSettings(
            token=self._token,
            host=self._config[options.TASKMANAGER_HOST],
            bind_host=self._config[options.TASKMANAGER_BIND_HOST],
            slots=self._slot_count or parallelism,
            job_dir=job_dir,
            scratch_dir=self._folders.new_scratch(),
            config=self._config.to_wire(),
        )

    def _report(self, report: SlotReport) -> None:
        if report.exited.HasField("failure"):
            log.info("Job %s: %s", report.slot.job_id, report.exited.failure.message)
        self._outbox.put_nowait(WorkerMessage(report=report))

    async def _release_job(self, job_id: str) -> None:
        slots = [slot for key, slot in self._slots.items() if key[0] == job_id]
        for slot in slots:
            slot.kill()
        if slots:
            await asyncio.wait([slot.ended for slot in slots])
        self._jobs_with_files.discard(job_id)
        aside = self._folders.set_aside(self._folders.job(job_id))
        self._in_background(asyncio.to_thread(local_folders.remove, aside))

    async def _release_all_jobs(self) -> None:
        # The next JobManager may never have heard of these jobs, and would not release them.
        await asyncio.gather(*map(self._release_job, list(self._jobs_with_files)))

    def _in_background(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def _raise_if_final(error: grpc.aio.AioRpcError, address: str) -> None:
    if error.code() in _WRONG_TOKEN:
        raise ClusterError(
            f"The JobManager at {address} refused this TaskManager's token. Set TAILRACE_TOKEN to "
            "the JobManager's, which is in the file `token` of its Tailrace home (~/.tailrace)."
        ) from None
    if error.code() in _REFUSED:
        raise ClusterError(
            f"The JobManager at {address} refused this TaskManager: {error.details()}"
        ) from None

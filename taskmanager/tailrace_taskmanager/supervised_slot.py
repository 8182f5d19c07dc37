"""One slot as its supervisor sees it, from Deploy to `exited`.

Invariant: `exited` is reported exactly once, after all else that the slot said and after its
process is gone.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable
from pathlib import Path

from tailrace_core.errors import OutageError, TailraceError
from tailrace_proto.job_pb2 import Failure
from tailrace_proto.worker_pb2 import Exited, SlotCommand, SlotReport
from tailrace_taskmanager import diagnosis, local_folders, stack_dumps
from tailrace_taskmanager.forks import Fork, Forks
from tailrace_taskmanager.slot_settings import CRASH_FILE, STACK_FILE, SlotSettings

_STUCK_AFTER_S = 3.0
_STACK_WRITTEN_WITHIN_S = 0.3
_LAST_WORDS_WITHIN_S = 1.0


def _take_dump(path: Path) -> str:
    """Read the file and empty it. The slot only appends."""
    try:
        with path.open("r+", errors="replace") as file:
            dump = file.read()
            file.truncate(0)
            return dump
    except OSError:
        return ""


async def _ask_for_stacks(pid: int, stack_file: Path) -> str:
    _take_dump(stack_file)  # The late answer to an earlier request.
    for request in (stack_dumps.DUMP_WITH_GIL, stack_dumps.DUMP_WITHOUT_GIL):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, request)
        await asyncio.sleep(_STACK_WRITTEN_WITHIN_S)
        if dump := _take_dump(stack_file):
            break
    return dump


class SupervisedSlot:
    def __init__(
        self,
        deploy: SlotCommand,
        make_settings: Callable[[], SlotSettings],
        forks: Forks,
        report: Callable[[SlotReport], None],
    ) -> None:
        self._id = deploy.slot
        self._forks = forks
        self._report_upwards = report
        self._commands: asyncio.Queue[bytes] = asyncio.Queue()
        self._kill_wanted = asyncio.get_running_loop().create_future()
        self._heard_at = 0.0
        self._stuck_at = ""
        self._blame = ""
        self._died_unasked = False
        self.pid = 0
        """0 unless its process is running."""
        self.resident_bytes = 0
        """As the memory guard last saw."""
        self.send(deploy)
        self.ended = asyncio.create_task(self._live(make_settings))

    def send(self, command: SlotCommand) -> None:
        self._commands.put_nowait(command.SerializeToString())

    def kill(self, blame: str = "") -> None:
        """`blame` says what the slot did wrong, and makes its end a failure."""
        if not self._kill_wanted.done():
            self._blame = blame
            self._kill_wanted.set_result(None)

    def _report(self, report: SlotReport) -> None:
        report.slot.CopyFrom(self._id)
        self._report_upwards(report)

    async def _live(self, make_settings: Callable[[], SlotSettings]) -> None:
        settings = failure = None
        try:
            if await self._template_is_warm():
                settings = make_settings()
                failure = await self._run(await self._forks.fork(), settings)
        except OSError as error:
            failure = Failure(kind=Failure.OUTAGE, message=f"A slot could not start: {error}.")
        except TailraceError as error:
            kind = Failure.OUTAGE if isinstance(error, OutageError) else Failure.FATAL
            failure = Failure(kind=kind, message=str(error))
        self._report(SlotReport(exited=Exited(failure=failure)))
        if settings:
            await asyncio.to_thread(local_folders.remove, settings.scratch_dir)

    async def _template_is_warm(self) -> bool:
        """False if a Kill came first: it need not wait for kernels to compile."""
        warm = asyncio.create_task(self._forks.warm())
        await asyncio.wait([warm, self._kill_wanted], return_when=asyncio.FIRST_COMPLETED)
        if warm.cancel():
            return False
        warm.result()
        return True

    async def _run(self, fork: Fork, settings: SlotSettings) -> Failure | None:
        self._heard_at, self.pid = time.monotonic(), fork.pid
        fork.send(pickle.dumps(settings))
        reports = asyncio.create_task(self._relay_reports(fork))
        while_alive = [
            asyncio.create_task(self._relay_commands(fork)),
            asyncio.create_task(self._kill_when_wanted(fork)),
            asyncio.create_task(self._watch_for_silence(fork, settings.scratch_dir / STACK_FILE)),
        ]
        try:
            exit_code = await fork.exit_code()
            self.pid = 0
            asked = self._kill_wanted.done() and not self._died_unasked
            for task in while_alive:
                task.cancel()
            # A daemon that the slot forked could hold the link open for ever.
            await asyncio.wait([reports], timeout=_LAST_WORDS_WITHIN_S)
        finally:
            for task in (reports, *while_alive):
                task.cancel()
            fork.close()
        who = f"Slot {self._id.subtask} (pid {fork.pid} on {settings.host})"
        if self._blame:
            return Failure(kind=Failure.USER_CODE, message=f"{who} {self._blame}")
        if asked and exit_code == -signal.SIGKILL:
            return None
        return diagnosis.explain_death(
            who, exit_code, _take_dump(settings.scratch_dir / CRASH_FILE)
        )

    async def _relay_commands(self, fork: Fork) -> None:
        while True:
            fork.send(await self._commands.get())

    async def _relay_reports(self, fork: Fork) -> None:
        async for message in fork.messages():
            self._heard_at = time.monotonic()
            self._set_stuck_at("")
            self._report(SlotReport.FromString(message))
        # A slot's death breaks its peers' links, so a Kill can come before its exit status.
        self._died_unasked = not self._kill_wanted.done()

    async def _kill_when_wanted(self, fork: Fork) -> None:
        await asyncio.shield(self._kill_wanted)
        with contextlib.suppress(OSError):
            fork.kill()

    async def _watch_for_silence(self, fork: Fork, stack_file: Path) -> None:
        while True:
            heard_at = self._heard_at
            await asyncio.sleep(_STUCK_AFTER_S)
            if self._heard_at == heard_at:
                dump = await _ask_for_stacks(fork.pid, stack_file)
                if self._heard_at == heard_at:
                    self._set_stuck_at(diagnosis.stuck_at(dump))

    def _set_stuck_at(self, place: str) -> None:
        if place != self._stuck_at:
            self._stuck_at = place
            self._report(SlotReport(stuck_at=place))

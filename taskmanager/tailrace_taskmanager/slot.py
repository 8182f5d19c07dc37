"""A slot's process: run one subtask of one attempt, until the TaskManager ends it.

Invariant: the main thread owns the dataflow. Other threads reach it only through the inbox.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from typing import NoReturn

from tailrace_core.cadence import SHORTEST_INTERVAL_S, refresh_interval_s
from tailrace_core.config import Config
from tailrace_core.memory import slot_budget
from tailrace_core.secret import hide
from tailrace_core.storage import Storage, credentials_have_worked
from tailrace_proto.job_pb2 import LogEntries
from tailrace_proto.worker_pb2 import Ready, SlotCommand, SlotReport
from tailrace_taskmanager.dataflow import Dataflow
from tailrace_taskmanager.elements import Packet
from tailrace_taskmanager.exchange import Exchange
from tailrace_taskmanager.failures import describe_failure
from tailrace_taskmanager.garbage import collect_in_background
from tailrace_taskmanager.job_code import load_plan
from tailrace_taskmanager.probe import check_shared
from tailrace_taskmanager.slot_log import SlotLog
from tailrace_taskmanager.slot_settings import SlotSettings
from tailrace_taskmanager.surroundings import Surroundings

# By name, as a job's own code is: nothing here depends on what they load.
_WARM_UPS = ("tailrace_state.warm:warm_up", "tailrace_connectors.files.text.warm:warm_up")


def preload() -> None:
    """What every slot would otherwise load for itself."""
    for warm_up in _WARM_UPS:
        resolve_name(warm_up)()


def run_slot(link: Connection, settings: SlotSettings) -> NoReturn:
    collect_in_background()
    slot = _Slot(link, settings)
    try:
        slot.run()
    except BaseException as error:
        slot.report(SlotReport(failed=describe_failure(error)))
    while True:
        signal.pause()


def _raise(error: BaseException) -> None:
    raise error


def _wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class _Slot:
    def __init__(self, link: Connection, settings: SlotSettings) -> None:
        self._link = link
        self._settings = settings
        self._sending = threading.Lock()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        first = SlotCommand.FromString(link.recv_bytes())
        self._id, self._deploy = first.slot, first.deploy
        self._started = False
        self._early_packets: list[tuple[int, Packet]] = []
        self._log = SlotLog()
        threading.Thread(target=self._read_commands, name="commands", daemon=True).start()

    def report(self, report: SlotReport) -> None:
        if report.HasField("committed"):
            # The TaskManager may end this process as soon as the last commit is known.
            self._report_metrics()
            sys.stdout.flush()
        if report.WhichOneof("report") in ("committed", "failed"):
            self._report_log()
        if report.HasField("notice"):
            report.notice = hide(report.notice)
        with self._sending:
            self._link.send_bytes(report.SerializeToString())

    def run(self) -> NoReturn:
        self._restore()
        began = tick_due = metrics_due = time.monotonic()
        while True:
            worked = self._started and self._dataflow.step()
            if (now := time.monotonic()) >= tick_due:
                tick_due = now + SHORTEST_INTERVAL_S
                self._report_log()
                if now >= metrics_due:
                    metrics_due = now + refresh_interval_s(now - began)
                    self._report_metrics()
            if not worked:
                self._exchange.flush()
                self._wait(tick_due - time.monotonic())
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()

    def _report_metrics(self) -> None:
        self.report(SlotReport(metrics=self._dataflow.measure()))

    def _report_log(self) -> None:
        if lines := self._log.take():
            self.report(SlotReport(logged=LogEntries(entries=lines)))

    def _restore(self) -> None:
        deploy, settings = self._deploy, self._settings
        config = Config(settings.config).merged(Config(dict(deploy.graph.config)))
        self._log.capture(config)
        if self._id.attempt > 1:
            credentials_have_worked.set()  # In the process of an earlier attempt.
        if deploy.probe_url:
            check_shared(Storage(config), deploy.probe_url, deploy.data_url)
        self._exchange = Exchange(
            self._id,
            deploy.parallelism,
            settings,
            deliver=lambda sender, packet: self._inbox.put(partial(self._receive, sender, packet)),
            fail=lambda error: self._inbox.put(partial(_raise, error)),
        )
        surroundings = Surroundings(
            config=config,
            job_dir=settings.job_dir,
            scratch_dir=settings.scratch_dir,
            budget_bytes=slot_budget(config, settings.slots),
            now_ms=_wall_clock_ms,
            wake=lambda: self._inbox.put(lambda: None),
            report=self.report,
            send=self._exchange.send,
        )
        plan = load_plan(
            deploy.graph.code,
            settings.scratch_dir / "modules",
            say=lambda text: self.report(SlotReport(notice=text)),
        )
        self._dataflow = Dataflow(plan, self._id, deploy, surroundings)
        prepared = self._dataflow.prepare() if self._id.subtask == 0 else {}
        if deploy.check_only:
            self._dataflow.open(prepared)
        ready = Ready(data_address=self._exchange.address, pid=os.getpid(), prepared=prepared)
        self.report(SlotReport(ready=ready))

    def _wait(self, longest_s: float) -> None:
        if self._started and (wake_at := self._dataflow.wake_at()) is not None:
            longest_s = min(longest_s, (wake_at - _wall_clock_ms()) / 1000)
        try:
            action = self._inbox.get(timeout=max(longest_s, 0))
        except Empty:
            return
        action()

    def _receive(self, sender: int, packet: Packet) -> None:
        if self._started:
            self._dataflow.receive(sender, packet)
        else:
            # A peer may have had its Start, and even a trigger, while our steps are not yet open.
            self._early_packets.append((sender, packet))

    def _handle(self, command: SlotCommand) -> None:
        if command.HasField("start"):
            self._exchange.connect(command.start.peers)
            self._dataflow.open(command.start.prepared)
            self._started = True
            while self._early_packets:
                self._dataflow.receive(*self._early_packets.pop(0))
        else:
            self._dataflow.handle(command)

    def _read_commands(self) -> None:
        try:
            while True:
                command = SlotCommand.FromString(self._link.recv_bytes())
                self._inbox.put(partial(self._handle, command))
        except EOFError, OSError:
            os._exit(1)

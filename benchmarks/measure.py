"""Run one command to its end and measure the time, memory and disk it took (Linux only).

Invariant: no process of the command outlives the measurement, and no other process is touched.
"""

import contextlib
import ctypes
import os
import re
import resource
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from tests.support.cluster import Shell

PR_SET_CHILD_SUBREAPER = 36
SAMPLE_S = 0.2


@dataclass
class Peaks:
    """The most that was seen at any sample, in bytes."""

    memory: int = 0
    memory_by_process: dict[int, int] = field(default_factory=dict)
    checkpoints: int = 0
    working_files: int = 0

    def sample(self, state: Path, shared_pages_once: bool) -> None:
        resident = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(OSError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes_kb = dict(re.findall(r"(VmRSS|VmHWM):\s+(\d+)", status))
                if sizes_kb:  # A zombie has none.
                    own = int(sizes_kb["VmRSS"]) << 10
                    # Walking the pages slows a job. A JVM has the most, and shares none.
                    if shared_pages_once and process.name() != "java":
                        own = process.memory_full_info().pss
                    resident += own
                    self.memory_by_process[process.pid] = int(sizes_kb["VmHWM"]) << 10
        self.memory = max(self.memory, resident)
        checkpoints = state / "checkpoints"
        self.checkpoints = max(self.checkpoints, folder_bytes(checkpoints))
        self.working_files = max(self.working_files, folder_bytes(state, skip=checkpoints))


@dataclass(frozen=True)
class Measurement:
    exit_code: int
    timed_out: bool
    wall_s: float
    cpu_s: float
    other_cpu_s: float
    peaks: Peaks


def folder_bytes(folder: Path, skip: Path | None = None) -> int:
    """The size of a folder that is changing under us; hard links count once."""
    sizes = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if Path(parent, name) != skip]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def machine_cpu_s() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def descendants_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def shell_cpu_s(shell: Shell) -> float:
    """The CPU time so far of a shell's processes, and of all the children that have ended."""
    return descendants_cpu_s() + sum(sum(p.cpu_times()[:4]) for p in shell.processes())


def core_shares(shells: Sequence[Shell], seconds: float) -> list[float]:
    """The share of one core that each shell's processes take over the next `seconds`."""
    before = [shell_cpu_s(shell) for shell in shells]
    time.sleep(seconds)
    return [(shell_cpu_s(shell) - was) / seconds for shell, was in zip(shells, before, strict=True)]


def end_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def measure(
    command: list[str],
    env: Mapping[str, str],
    state: Path,
    log: Path,
    timeout_s: float,
    shared_pages_once: bool = False,
) -> Measurement:
    """Run `command` in the folder `state`. The caller must have no other child process."""
    # Adopt orphans, such as a JVM that outlives its Python parent, so their CPU time counts.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    os.sync()  # Otherwise this job's first fsync pays for what the last one wrote.
    peaks, ended = Peaks(), threading.Event()
    machine_before, cpu_before, start = machine_cpu_s(), descendants_cpu_s(), time.monotonic()
    with log.open("w") as file:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env, cwd=state
        )

    def watch() -> None:
        while not ended.wait(SAMPLE_S):
            peaks.sample(state, shared_pages_once)
            if time.monotonic() - start > timeout_s:
                job.kill()

    # Sampling has its own thread so that this one blocks in wait() and sees the exit at once.
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        code = job.wait()
        wall_s = time.monotonic() - start
    finally:
        ended.set()
        watcher.join()
        end_descendants()
    cpu_s = descendants_cpu_s() - cpu_before
    other_cpu_s = max(machine_cpu_s() - machine_before - cpu_s, 0)
    return Measurement(code, code != 0 and wall_s > timeout_s, wall_s, cpu_s, other_cpu_s, peaks)

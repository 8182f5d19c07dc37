"""Time one entrant on one workload: its start-up, then its runs at full size, each one checked.

Invariant: a result has a speed only if every one of its runs ended well and equalled the oracle.
"""

import os
import shutil
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from benchmarks.engines import ENGINES
from benchmarks.generate import DataSet
from benchmarks.home import ROOT
from benchmarks.job import MAX_DELAY_S, PARALLELISM, STANDARD_WORKLOADS
from benchmarks.lineup import Entrant
from benchmarks.measure import Measurement, measure
from benchmarks.oracle import check

LOCAL_ONLY = {"AWS_EC2_METADATA_DISABLED": "true", "SPARK_LOCAL_IP": "127.0.0.1"}
# Flink and Spark read files one after another, so with more files than readers a short delay
# drops rows. This one is longer than the data's whole span.
HOLD_EVERYTHING_S = 1800


def job_environment(python: Path) -> dict[str, str]:
    env = os.environ | LOCAL_ONLY
    env |= {"PATH": f"{python.parent}{os.pathsep}{env['PATH']}", "PYTHONPATH": str(ROOT)}
    env.pop("TAILRACE_JOBMANAGER", None)  # The job must run here, not on the user's cluster.
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # The warm-up must leave its bytecode behind.
    return env


class TrialFailed(Exception):
    pass


@dataclass
class Result:
    workload: str
    entrant: Entrant
    rows: int
    startups_s: list[float] = field(default_factory=list)
    runs: list[Measurement] = field(default_factory=list)
    problem: str | None = None

    @property
    def startup_s(self) -> float:
        return statistics.median(self.startups_s)

    @property
    def median_run(self) -> Measurement:
        return sorted(self.runs, key=lambda run: run.wall_s)[len(self.runs) // 2]

    @property
    def rows_per_s(self) -> float | None:
        """Steady throughput; None too where the input was too small to outlast the start-up."""
        if self.problem or self.median_run.wall_s <= max(self.startups_s):
            return None
        return self.rows / (self.median_run.wall_s - self.startup_s)


@dataclass
class Track:
    """What all the trials of one comparison share."""

    home: Path
    interpreters: dict[str, Path]
    data: DataSet
    repeats: int
    startup_repeats: int
    timeout_s: float
    shared_pages_once: bool = False
    warmed: set[str] = field(default_factory=set)

    def trial(self, workload: str, entrant: Entrant) -> Result:
        tiny = DataSet(1_000, 10, self.data.files, self.data.skew).folder(self.home / "data")
        full = self.data.folder(self.home / "data")
        result = Result(workload, entrant, self.data.rows)
        try:
            if entrant.engine == "tailrace":
                # Kernels compile once a machine, and some are reached only by a large input.
                self._run(workload, entrant, full if workload in STANDARD_WORKLOADS else tiny)
            elif entrant.engine not in self.warmed:
                self._run(workload, entrant, tiny)
                self.warmed.add(entrant.engine)
            for _ in range(self.startup_repeats):
                result.startups_s.append(self._run(workload, entrant, tiny).wall_s)
            for _ in range(self.repeats):
                result.runs.append(self.checked_run(workload, entrant))
        except TrialFailed as failure:
            result.problem = str(failure)
        return result

    def checked_run(self, workload: str, entrant: Entrant) -> Measurement:
        full = self.data.folder(self.home / "data")
        run = self._run(workload, entrant, full)
        self._check(workload, full)
        return run

    def log(self, workload: str, entrant: Entrant) -> Path:
        parts = workload, entrant.engine, entrant.backend, entrant.mode
        return self.home / "logs" / f"{'-'.join(filter(None, parts))}.log"

    def _run(self, workload: str, entrant: Entrant, data: Path) -> Measurement:
        out, state = self.home / "scratch" / "out", self.home / "scratch" / "state"
        for folder in (out, state):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        log = self.log(workload, entrant)
        log.parent.mkdir(exist_ok=True)

        python = self.interpreters[entrant.engine]
        delay_s = MAX_DELAY_S if self.data.files <= PARALLELISM else HOLD_EVERYTHING_S
        command = [python, "-m", ENGINES[entrant.engine].module, workload, data, out, state]
        command += ["--backend", entrant.backend, "--mode", entrant.mode, "--delay-s", str(delay_s)]
        env = job_environment(python)

        run = measure(
            list(map(str, command)), env, state, log, self.timeout_s, self.shared_pages_once
        )
        if run.timed_out:
            raise TrialFailed(f"not done in {self.timeout_s:g} s")
        if run.exit_code:
            raise TrialFailed(f"exit status {run.exit_code}")
        return run

    def _check(self, workload: str, data: Path) -> None:
        try:
            verdict = check(workload, data, self.home / "scratch" / "out")
        except duckdb.Error as error:
            raise TrialFailed(f"unreadable output: {str(error).splitlines()[0]}") from error
        if verdict.missing or verdict.unexpected:
            raise TrialFailed(str(verdict))

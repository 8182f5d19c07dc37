"""Present a comparison's results as Markdown and as JSON.

Invariant: Tailrace's ratio is to the fastest rival whose output was correct in the same run.
"""

import os
import platform
import re
import subprocess
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.engines import ENGINES, PACKAGES, Engine
from benchmarks.generate import DataSet
from benchmarks.job import PARALLELISM
from benchmarks.trial import Result

NOISY_S = 0.2
NOISY_SHARE = 0.1  # Of the wall time.


def describe_machine(engines: list[Engine]) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"{name}=={version(name)}" for name in ("tailrace", "polars", "numba", "duckdb")]
    versions += sorted({PACKAGES[e.environment][0] for e in engines if e.environment})
    versions.append(f"Python {platform.python_version()}")
    if any(engine.needs_java for engine in engines):
        versions.append(subprocess.check_output(["java", "--version"], text=True).splitlines()[0])
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB of memory, Linux {platform.release()}",
        "versions": ", ".join(versions).replace("==", " "),
    }


def fastest_rival(workload: str, results: list[Result]) -> Result | None:
    rivals = [
        result
        for result in results
        if result.workload == workload
        and result.rows_per_s
        and result.entrant.engine not in ("tailrace", "duckdb")
        and (workload != "udf" or ENGINES[result.entrant.engine].udf_in_python)
    ]
    return max(rivals, key=lambda result: result.rows_per_s or 0, default=None)


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def megabytes(size: int) -> str:
    return f"{size >> 20:,} MB"


def noise_mark(other_cpu_s: float, wall_s: float) -> str:
    return " (noisy)" if other_cpu_s > max(NOISY_S, NOISY_SHARE * wall_s) else ""


def speed(result: Result) -> str:
    return f"{result.rows_per_s:,.0f}" if result.rows_per_s else "-"


def result_row(result: Result) -> list[str]:
    figures = ["-"] * 5
    if result.runs:
        run = result.median_run
        noisy = noise_mark(run.other_cpu_s, run.wall_s)
        figures = [
            f"{run.wall_s:.2f} s",
            f"{result.startup_s:.2f} s",
            f"{run.cpu_s:.1f} s",
            megabytes(run.peaks.memory),
            f"{run.other_cpu_s:.1f} s{noisy}",
        ]
    correct = f"NO: {result.problem}" if result.problem else "yes"
    return [result.workload, result.entrant.title, speed(result), *figures, correct]


def state_row(result: Result) -> list[str]:
    peaks = result.median_run.peaks
    largest = sorted(peaks.memory_by_process.values(), reverse=True)
    # Tailrace's slots are its largest processes; Flink's all share one JVM.
    holders = largest[: PARALLELISM if result.entrant.engine == "tailrace" else 1]
    return [
        result.entrant.title,
        ", ".join(map(megabytes, holders)),
        megabytes(peaks.working_files),
        megabytes(peaks.checkpoints),
    ]


def ratios(results: list[Result]) -> list[tuple[Result, Result, float]]:
    """For each workload: Tailrace's result, the rival's to beat, and the ratio of their speeds."""
    return [
        (ours, rival, ours.rows_per_s / rival.rows_per_s)
        for ours in results
        if ours.entrant.engine == "tailrace" and ours.rows_per_s
        if (rival := fastest_rival(ours.workload, results)) and rival.rows_per_s
    ]


def to_markdown(results: list[Result], data: DataSet, machine: dict[str, str]) -> str:
    header = ["Workload", "Engine", "Steady rows/s", "Wall", "Start-up", "CPU", "Peak memory"]
    sections = [table([*header, "Other CPU", "Correct"], map(result_row, results))]
    if huge := [result for result in results if result.workload == "hugestate" and result.runs]:
        header = ["hugestate", "Peak memory a slot or JVM", "State on disk", "Checkpoints on disk"]
        sections.append(table(header, map(state_row, huge)))
    if summary := [
        [ours.workload, speed(ours), rival.entrant.title, speed(rival), f"{ratio:.2f}x"]
        for ours, rival, ratio in ratios(results)
    ]:
        header = ["Workload", "Tailrace rows/s", "Fastest correct rival", "Its rows/s", "Ratio"]
        sections.append(table(header, summary))
    if any(result.workload == "udf" for result in results):
        sections.append("On udf, only a rival that runs a Python function counts for the ratio.")
    sections.append(
        f"{data.rows:,} rows, {data.keys:,} users ({data.skew}), {data.files} files, "
        f"parallelism {PARALLELISM}.\n{machine['hardware']}.\n{machine['versions']}."
    )
    return "\n\n".join(sections)


def to_json(results: list[Result], data: DataSet, machine: dict[str, str]) -> dict[str, Any]:
    return machine | {
        "data": asdict(data),
        "ratios": {ours.workload: ratio for ours, _, ratio in ratios(results)},
        "results": [asdict(result) | {"rows_per_s": result.rows_per_s} for result in results],
    }

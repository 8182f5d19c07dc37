"""Keep each run as a line of JSON, and present the medians of all runs kept.

Invariant: a query has a speed only if every one of its runs gave the right output.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.nexmark.queries import QUERIES
from benchmarks.report import noise_mark, table


@dataclass(frozen=True)
class Run:
    query: str
    engine: str
    events: int
    seconds: float
    startup_s: float
    """The seconds of the same job on few events."""
    cpu_s: float
    """Less that of the same job on few events."""
    other_cpu_s: float
    problem: str | None

    def save(self, path: Path) -> None:
        with path.open("a") as file:
            print(json.dumps(asdict(self)), file=file)


def load(path: Path) -> list[Run]:
    return [Run(**json.loads(line)) for line in path.read_text().splitlines()]


def events_per_s(runs: list[Run]) -> float | None:
    """None too where the input was too small to outlast the start-up."""
    if not runs or any(run.problem for run in runs):
        return None
    steady_s = median(run.seconds for run in runs) - median(run.startup_s for run in runs)
    return runs[0].events / steady_s if steady_s > 0 else None


def cells(runs: list[Run]) -> list[str]:
    if not runs:
        return ["-"] * 3
    speed = events_per_s(runs)
    problem = next((f"WRONG: {run.problem}" for run in runs if run.problem), "too short")
    other_cpu_s, seconds = median(r.other_cpu_s for r in runs), median(r.seconds for r in runs)
    noisy = noise_mark(other_cpu_s, seconds)
    return [
        f"{speed:,.0f}{noisy}" if speed else problem,
        f"{seconds:.2f} - {median(run.startup_s for run in runs):.2f} s",
        f"{median(run.cpu_s for run in runs):.1f} s",
    ]


def to_markdown(runs: list[Run]) -> str:
    rows, ratios = [], {}
    for query in QUERIES:
        ours, theirs = (
            [run for run in runs if (run.query, run.engine) == (query, engine)]
            for engine in ("tailrace", "flink_sql")
        )
        if (our_speed := events_per_s(ours)) and (their_speed := events_per_s(theirs)):
            ratios[query] = our_speed / their_speed
        if ours or theirs:
            ratio = f"{ratios[query]:.1f}x" if query in ratios else "-"
            rows.append([query, *cells(ours), *cells(theirs), ratio, f"{len(ours)}, {len(theirs)}"])
    figures = ("Job - start-up", "CPU")
    header = ["Query", "Tailrace events/s", *figures, "Flink SQL events/s", *figures]
    text = table([*header, "Ratio", "Runs"], rows)
    if ratios:
        lowest = min(ratios, key=ratios.__getitem__)
        text += (
            f"\n\nGeometric mean of {len(ratios)} ratios: {geometric_mean(ratios.values()):.2f}x. "
            f"Lowest: {ratios[lowest]:.2f}x, on {lowest}."
        )
    return text

"""Tailrace's peak memory beside Flink's, at the smallest heap that keeps Flink's speed.

Invariant: a page that several processes share counts once, and every output equals DuckDB's.
"""

import os
from bisect import bisect_left
from dataclasses import replace

import click

from benchmarks.compare import only_comparison, say
from benchmarks.engines import ENGINES, install
from benchmarks.generate import STANDARD
from benchmarks.home import HOME
from benchmarks.job import STANDARD_WORKLOADS
from benchmarks.lineup import Entrant, entrants
from benchmarks.measure import Measurement
from benchmarks.report import megabytes, table
from benchmarks.trial import Track, TrialFailed

HEAPS = ("128m", "256m", "512m", "1g", "2g", "4g")
AMPLE_HEAP = "8g"
SLOWER = 1.3
"""Twice the noise between runs, which must not push Flink to a larger heap."""


def smallest_heap(track: Track, workload: str, flink: Entrant) -> tuple[str, Measurement]:
    os.environ["FLINK_HEAP"] = AMPLE_HEAP
    runs = {AMPLE_HEAP: track.checked_run(workload, flink)}
    impatient = replace(track, timeout_s=runs[AMPLE_HEAP].wall_s * SLOWER)

    def suffices(heap: str) -> bool:
        os.environ["FLINK_HEAP"] = heap
        try:
            runs[heap] = impatient.checked_run(workload, flink)
        except TrialFailed as failure:
            say(f"{workload}, {flink.title}, {heap}: {failure}")
        return heap in runs

    heap = (*HEAPS, AMPLE_HEAP)[bisect_left(HEAPS, True, key=suffices)]
    return heap, runs[heap]


@click.command()
@click.option("-w", "workloads", type=click.Choice(STANDARD_WORKLOADS), multiple=True)
def main(workloads: tuple[str, ...]) -> None:
    """Run each workload once on Tailrace, and on Flink with several heaps."""
    engines = ("tailrace", "flink_java", "flink_sql")
    lines = []
    with only_comparison():
        interpreters = {name: install(ENGINES[name], HOME / "venvs") for name in engines}
        track = Track(HOME, interpreters, STANDARD, 1, 1, 900, shared_pages_once=True)
        for workload in workloads or STANDARD_WORKLOADS:
            ours, flink, *_ = entrants(workload, engines, everything=False)
            track.checked_run(workload, ours)  # Compiling a kernel takes memory too, once.
            used = track.checked_run(workload, ours).peaks.memory
            heap, run = smallest_heap(track, workload, flink)
            theirs = run.peaks.memory
            figures = megabytes(used), megabytes(theirs), heap, f"{used / theirs:.2f}"
            lines.append([workload, flink.title, *figures])
            say(" | ".join(lines[-1]))
    click.echo(table(["Workload", "Rival", "Tailrace", "Flink", "Its heap", "Ratio"], lines))


if __name__ == "__main__":
    main()

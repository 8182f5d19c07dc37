"""How throughput and the CPU time for each row change with the parallelism.

Invariant: the input is the same at every parallelism, and every output equals DuckDB's.
"""

import os
import statistics
import tempfile
from pathlib import Path

import click

from benchmarks.checkpointing import run
from benchmarks.generate import DataSet
from benchmarks.home import HOME
from benchmarks.job import STANDARD_WORKLOADS
from benchmarks.report import table

FILES = 16


def medians(workload: str, data: DataSet, parallelism: int, repeats: int) -> tuple[float, float]:
    """Wall and CPU time."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            runs.append(run(workload, Path(folder), "-p", str(parallelism), data=data))
    return statistics.median(r.wall_s for r in runs), statistics.median(r.cpu_s for r in runs)


@click.command(context_settings={"show_default": True})
@click.option(
    "-w",
    "workloads",
    type=click.Choice(STANDARD_WORKLOADS),
    multiple=True,
    default=STANDARD_WORKLOADS,
)
@click.option("-p", "parallelisms", type=int, multiple=True, default=(1, 2, 4, 8, 16))
@click.option("--rows", default=10_000_000)
@click.option("--repeats", default=3)
@click.option("--core-a-slot", is_flag=True, help="Give a job no more cores than it has slots.")
def main(
    workloads: tuple[str, ...],
    parallelisms: tuple[int, ...],
    rows: int,
    repeats: int,
    core_a_slot: bool,
) -> None:
    """Each figure is less that of the same job, at the same parallelism, on 1,000 rows."""
    full, tiny = DataSet(rows, 100_000, FILES, "uniform"), DataSet(1_000, 10, FILES, "uniform")
    cores, lines = sorted(os.sched_getaffinity(0)), []
    for workload in workloads:
        lines.append([workload])
        for parallelism in parallelisms:
            os.sched_setaffinity(0, cores[:parallelism] if core_a_slot else cores)
            startup = medians(workload, tiny, parallelism, repeats)
            wall_s, cpu_s = medians(workload, full, parallelism, repeats)
            if wall_s <= startup[0]:
                raise click.ClickException("The job took no longer than its start. Raise --rows.")
            rate, cost = rows / (wall_s - startup[0]), (cpu_s - startup[1]) / rows
            lines[-1].append(f"{rate / 1e6:.2f}M rows/s, {cost * 1e9:,.0f} ns")
            click.echo(f"{workload} at {parallelism}: {lines[-1][-1]}", err=True)
    click.echo(table(["Parallelism", *map(str, parallelisms)], lines))


if __name__ == "__main__":
    main()

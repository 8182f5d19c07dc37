"""The command that runs Tailrace and its rivals side by side and prints the comparison.

Invariant: one job runs at a time, and nothing is installed or generated while one is timed.
"""

import json
import shutil
import signal
import time

import click
from filelock import AcquireReturnProxy, FileLock, Timeout

from benchmarks import report
from benchmarks.engines import ENGINES, install
from benchmarks.generate import DataSet
from benchmarks.home import HOME
from benchmarks.job import PARALLELISM, STANDARD_WORKLOADS, WORKLOADS
from benchmarks.lineup import Entrant, entrants
from benchmarks.trial import Result, Track

POSITIVE = click.IntRange(min=1)


def say(text: str) -> None:
    click.echo(text, err=True)


def only_comparison() -> AcquireReturnProxy:
    HOME.mkdir(exist_ok=True)
    try:
        return FileLock(HOME / "lock").acquire(blocking=False)
    except Timeout:
        raise click.ClickException("Another comparison is running. Wait for its end.") from None


def run_trials(track: Track, trials: list[tuple[str, Entrant]]) -> list[Result]:
    """Run the trials in order, print the tables, and save the figures after each trial."""
    machine = report.describe_machine([ENGINES[name] for name in track.interpreters])
    saved = HOME / f"results-{time.strftime('%Y%m%d-%H%M%S')}.json"
    results: list[Result] = []
    try:
        for number, (workload, entrant) in enumerate(trials, 1):
            click.echo(
                f"[{number}/{len(trials)}] {workload}, {entrant.title}: ", nl=False, err=True
            )
            result = track.trial(workload, entrant)
            results.append(result)
            if result.problem:
                say(f"{result.problem}; see {track.log(workload, entrant)}")
            else:
                say(f"{report.speed(result)} rows/s")
            saved.write_text(json.dumps(report.to_json(results, track.data, machine), indent=2))
    finally:
        if results:
            click.echo(f"\n{report.to_markdown(results, track.data, machine)}")
            say(f"\nSaved in {saved}")
    return results


@click.command(context_settings={"show_default": True})
@click.option(
    "-w",
    "--workload",
    "workloads",
    type=click.Choice(WORKLOADS),
    multiple=True,
    default=STANDARD_WORKLOADS,
    help="May be repeated.",
)
@click.option(
    "-e",
    "--engine",
    "engines",
    type=click.Choice(list(ENGINES)),
    multiple=True,
    help="May be repeated. By default, those that could be the fastest on each workload.",
)
@click.option("--all", "everything", is_flag=True, help="Every engine in every variant.")
@click.option("--rows", type=click.IntRange(min=1_000), default=10_000_000)
@click.option("--keys", type=POSITIVE, default=100_000, help="Distinct users.")
@click.option("--files", type=POSITIVE, default=PARALLELISM, help="Files that hold each input.")
@click.option("--skew", type=click.Choice(["uniform", "zipf"]), default="uniform")
@click.option("--repeats", type=POSITIVE, default=1, help="Full runs; the median is reported.")
@click.option("--startup-repeats", type=POSITIVE, default=3, help="Runs on 1,000 rows.")
@click.option("--timeout-s", type=POSITIVE, default=900, help="For one run.")
def main(
    workloads: tuple[str, ...],
    engines: tuple[str, ...],
    everything: bool,
    rows: int,
    keys: int,
    files: int,
    skew: str,
    repeats: int,
    startup_repeats: int,
    timeout_s: int,
) -> None:
    """Compare Tailrace with its rivals. Exits with 1 if a Tailrace job fails or is wrong."""
    trials = [(name, each) for name in workloads for each in entrants(name, engines, everything)]
    if not trials:
        raise click.UsageError("None of these engines has a version of these workloads.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the job is ended too.
    with only_comparison():
        say("Installing the rivals and generating the data, where that is not yet done.")
        names = dict.fromkeys(entrant.engine for _, entrant in trials)
        interpreters = {name: install(ENGINES[name], HOME / "venvs") for name in names}
        data = DataSet(rows, keys, files, skew)
        data.folder(HOME / "data")
        track = Track(HOME, interpreters, data, repeats, startup_repeats, timeout_s)
        results = run_trials(track, trials)
        if any(result.problem for result in results if result.entrant.engine == "tailrace"):
            raise SystemExit(1)
        shutil.rmtree(HOME / "scratch")


if __name__ == "__main__":
    main()

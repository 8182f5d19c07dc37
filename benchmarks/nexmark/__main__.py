"""The command that runs Nexmark on Tailrace and on Flink SQL, and prints the comparison.

Invariant: one job runs at a time, and nothing is generated or checked while one is timed.
"""

import os
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import click
import duckdb

from benchmarks.compare import POSITIVE, only_comparison, say
from benchmarks.engines import ENGINES
from benchmarks.home import HOME
from benchmarks.measure import end_descendants
from benchmarks.nexmark import results
from benchmarks.nexmark.answers import ANSWERS, check
from benchmarks.nexmark.engines import Engine, Flink, Tailrace, Timing
from benchmarks.nexmark.events import files, generate
from benchmarks.report import describe_machine

ENTRANTS = {"tailrace": Tailrace, "flink_sql": Flink}
STARTUP_EVENTS = 5_000
NO_BIDS_FACTOR = 5
"""Queries that read no bids get this many times the events, and so about as many bytes."""
WARM_UP = ("q0", "q4", "q5")
"""Run untimed on a third of the events: they reach the formats, the shuffle and the state."""


@dataclass(frozen=True)
class Course:
    """What all the runs of one command share."""

    events: int
    discard: bool
    scratch: Path

    def run(self, name: str, engine: Engine, query: str) -> results.Run:
        events = self.events * (1 if "bid" in ANSWERS[query].tables else NO_BIDS_FACTOR)
        if isinstance(engine, Tailrace):
            # Kernels compile once a machine. Taken for start-up, that would flatter the query.
            self.time(engine, query, STARTUP_EVENTS)
        startup, _ = self.time(engine, query, STARTUP_EVENTS)
        full, data = self.time(engine, query, events)
        return results.Run(
            *(query, name, events, full.seconds, startup.seconds),
            *(full.cpu_s - startup.cpu_s, full.other_cpu_s),
            None if self.discard else self.problem(engine, query, data),
        )

    def time(self, engine: Engine, query: str, events: int) -> tuple[Timing, Path]:
        data = generate(HOME / "data", events, ANSWERS[query].tables)
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        # The system drops idle files from its cache, and the disk is not what is compared.
        for table in ANSWERS[query].tables:
            for path in files(data, table, header=not isinstance(engine, Flink)).iterdir():
                with path.open("rb") as source, open(os.devnull, "wb") as nowhere:
                    shutil.copyfileobj(source, nowhere)
        return engine.run(query, data, None if self.discard else self.scratch / "out"), data

    def problem(self, engine: Engine, query: str, data: Path) -> str | None:
        try:
            verdict = check(query, data, self.scratch / "out", engine.writes_header)
        except duckdb.Error as error:
            return f"unreadable output: {str(error).splitlines()[0]}"
        # Flink drops the processing-time windows that are open when its input ends.
        excused = query == "q12" and isinstance(engine, Flink)
        if verdict.unexpected or (verdict.missing and not excused):
            return str(verdict)
        return None


@click.command(context_settings={"show_default": True})
@click.option("-q", "--query", "queries", type=click.Choice(list(ANSWERS)), multiple=True)
@click.option("-e", "--engine", "names", type=click.Choice(list(ENTRANTS)), multiple=True)
@click.option("--events", type=click.IntRange(min=3 * STARTUP_EVENTS), default=3_000_000)
@click.option("--runs", type=POSITIVE, default=3, help="Passes over the queries.")
@click.option("--discard", is_flag=True, help="Write no output, and so check none.")
@click.option(
    "--results",
    "saved",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file of earlier runs with the same options. These join them, and all count.",
)
def main(
    queries: tuple[str, ...],
    names: tuple[str, ...],
    events: int,
    runs: int,
    discard: bool,
    saved: Path | None,
) -> None:
    """Run Nexmark; -q and -e may be repeated. Exits with 1 if an output of Tailrace is wrong."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines are ended too.
    saved = saved or HOME / f"nexmark-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"
    course, engines = Course(events, discard, HOME / "nexmark"), {}
    with only_comparison():
        shutil.rmtree(course.scratch, ignore_errors=True)
        try:
            for name in names or ENTRANTS:
                (course.scratch / name).mkdir(parents=True)
                engines[name] = ENTRANTS[name](HOME, course.scratch / name)
            if "flink_sql" in engines:
                say("Warming up Flink's JVM.")
                for query in WARM_UP:
                    course.time(engines["flink_sql"], query, events // 3)
            for query in [*(queries or ANSWERS)] * runs:
                for name, engine in engines.items():
                    if query in engine.queries:
                        run = course.run(name, engine, query)
                        run.save(saved)
                        say(f"{query}, {name}: {' | '.join(results.cells([run]))}")
        finally:
            end_descendants()
        shutil.rmtree(course.scratch)
    kept = results.load(saved)
    machine = describe_machine([ENGINES[name] for name in engines])
    click.echo(f"\n{results.to_markdown(kept)}\n\n{machine['hardware']}.\n{machine['versions']}.")
    say(f"\nSaved in {saved}")
    if any(run.problem for run in kept if run.engine == "tailrace"):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

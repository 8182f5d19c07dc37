"""What checkpoints cost the window workload, and the memory that restoring 10 GB of state takes.

python -m benchmarks.checkpointing cost|restore
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.generate import STANDARD, DataSet
from benchmarks.home import HOME, ROOT
from benchmarks.measure import Measurement, folder_bytes, measure
from benchmarks.oracle import check
from benchmarks.trial import job_environment

ROUNDS = 7
TIMEOUT_S = 900


def run(
    workload: str,
    folder: Path,
    *flags: str,
    data: DataSet = STANDARD,
    kill_after_s: float | None = None,
) -> Measurement:
    """Its output is checked, unless it is still going after `kill_after_s` and is killed."""
    inputs, state = data.folder(HOME / "data"), folder / "state"
    state.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "tailrace", "run", *flags, ROOT / "benchmarks/tailrace_job.py"]
    command += [workload, inputs, folder / "out", state]
    env = job_environment(Path(sys.executable))
    done = measure(list(map(str, command)), env, state, folder / "log", kill_after_s or TIMEOUT_S)
    if done.timed_out and not kill_after_s:
        raise SystemExit(f"{workload} was not done in {TIMEOUT_S} s.")
    if not done.timed_out:
        verdict = check(workload, inputs, folder / "out")
        if done.exit_code or verdict.missing or verdict.unexpected:
            raise SystemExit(f"Wrong output: {verdict}\n{(folder / 'log').read_text()}")
    return done


def cost() -> None:
    seconds: dict[str, list[float]] = {"1h": [], "1s": [], "250ms": []}
    for _ in range(ROUNDS):
        for interval, times in seconds.items():
            with tempfile.TemporaryDirectory(dir=HOME) as folder:
                flag = f"-Dexecution.checkpointing.interval={interval}"
                times.append(run("window", Path(folder), flag).wall_s)
    print(f"| Interval | Wall, median of {ROUNDS} | Fastest | Slowest |\n| --- | --- | --- | --- |")
    for interval, times in seconds.items():
        figures = (statistics.median(times), min(times), max(times))
        print(f"| {interval} | {' | '.join(f'{each:.2f} s' for each in figures)} |")


def restore(kill_after_s: float) -> None:
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        killed = run("hugestate", Path(folder), kill_after_s=kill_after_s)
        if not killed.timed_out:
            raise SystemExit("The job finished before it was killed. Lower --kill-after-s.")
        stored = folder_bytes(Path(folder, "state/checkpoints"))
        resumed = run("hugestate", Path(folder))
        print(Path(folder, "log").read_text())
    print(f"Checkpoint folder at the kill: {stored >> 20:,} MB")
    for name, each in (("Before the kill", killed), ("Restore and the rest", resumed)):
        slots = sorted(each.peaks.memory_by_process.values())[-2:]
        print(f"{name}: {each.wall_s:.0f} s, peak {[size >> 20 for size in slots]} MB a slot")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cost", "restore"])
    parser.add_argument("--kill-after-s", type=float, default=75)
    arguments = parser.parse_args()
    cost() if arguments.part == "cost" else restore(arguments.kill_after_s)

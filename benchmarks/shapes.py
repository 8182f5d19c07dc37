"""The cost of a keyed job on inputs of many shapes, on each backend, embedded and on a cluster.

Invariant: a cost is shown only for a run whose output equals DuckDB's answer.
"""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import duckdb

from benchmarks.home import HOME, ROOT
from benchmarks.job import PARALLELISM
from benchmarks.measure import folder_bytes, shell_cpu_s
from benchmarks.oracle import quoted
from benchmarks.report import table
from benchmarks.shape_data import SHAPES, Shape
from tests.support.cluster import Cluster, Shell

TINY_ROWS = 1_000


class Setting(NamedTuple):
    job: str
    backend: str
    place: str


SETTINGS = {
    "-".join(setting): setting
    for setting in (
        *(
            Setting("window", backend, place)
            for place in ("embedded", "cluster")
            for backend in ("rocksdb", "filesystem", "memory")
        ),
        Setting("function", "rocksdb", "embedded"),
    )
}


def run(shell: Shell, setting: Setting, name: str, rows: int) -> float | None:
    """The CPU time of all processes. None if the state is more than the backend may keep."""
    shape = SHAPES[name]
    data = shape.folder(HOME / "data", name, rows)
    command = ["run", "--fresh", "-p", PARALLELISM, f"-Dstate.backend={setting.backend}"]
    if shape.slot_budget:
        command.append(f"-Dstate.backend.rocksdb.memory.fixed-per-slot={shape.slot_budget}")
    command += [ROOT / "benchmarks/shape_job.py", setting.job, data, shape.window_ms, *shape.key]
    shutil.rmtree(shell.cwd / "out", ignore_errors=True)
    before_s = shell_cpu_s(shell)
    done = shell.run(*command, status=None, env={"PYTHONPATH": str(ROOT)}, timeout=1800)
    cpu_s = shell_cpu_s(shell) - before_s
    if done.returncode and "state.backend.memory.max-size" in done.stderr:
        return None
    if done.returncode or not is_right(shell.cwd / "out", shape, setting.job, rows):
        raise click.ClickException(f"{name}, {setting}: wrong or no output.\n{done.stderr}")
    return cpu_s


def is_right(out: Path, shape: Shape, job: str, rows: int) -> bool:
    """Compares the count and the sum of the hashes of whole rows, which needs no sort."""
    digest = "SELECT count(*), sum(hash(*COLUMNS(*))) FROM ({})"
    written = f"FROM read_parquet({quoted(out / '[!._]*.parquet')})"
    ours, expected = (duckdb.sql(digest.format(q)) for q in (written, shape.answer(job, rows)))
    return ours.fetchall() == expected.fetchall()


@click.command()
@click.option("-s", "--shape", "shapes", type=click.Choice(list(SHAPES)), multiple=True)
@click.option("-o", "--on", "settings", type=click.Choice(list(SETTINGS)), multiple=True)
@click.option("--scale", default=1.0, help="A factor for every shape's rows.")
def main(shapes: tuple[str, ...], settings: tuple[str, ...], scale: float) -> None:
    """Print the CPU time for each byte of input, less that of the same job on 1,000 rows."""
    sizes = {name: int(SHAPES[name].rows * scale) for name in shapes or SHAPES}
    size_bytes = {
        name: folder_bytes(SHAPES[name].folder(HOME / "data", name, rows))
        for name, rows in sizes.items()
    }
    lines = {n: [n, f"{rows:,}", f"{size_bytes[n] / rows:,.0f}"] for n, rows in sizes.items()}
    for title in settings or SETTINGS:
        setting = SETTINGS[title]
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=HOME))
            embedded = setting.place == "embedded"
            shell = stack.enter_context(Shell(folder) if embedded else Cluster(folder, slots=1))
            startup_s = min(run(shell, setting, "plain", TINY_ROWS) or 0 for _ in range(2))
            for name, rows in sizes.items():
                cpu_s = run(shell, setting, name, rows)
                ns = cpu_s and (cpu_s - startup_s) * 1e9 / size_bytes[name]
                lines[name].append("over its cap" if ns is None else f"{ns:.1f}")
                click.echo(f"{title}, {name}: {lines[name][-1]}", err=True)
    titles = [title.replace("-", ", ") for title in settings or SETTINGS]
    click.echo(table(["Shape; ns a byte", "Rows", "Bytes a row", *titles], lines.values()))


if __name__ == "__main__":
    main()

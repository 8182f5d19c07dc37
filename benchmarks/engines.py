"""The engines, the pinned packages that each needs, and their installation.

Invariant: a rival is installed only in its own environment, never beside Tailrace.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import click

RIVALS_PYTHON = "3.12"  # Every pinned rival has wheels for it.
PACKAGES = {
    "flink": ("apache-flink==2.4.0",),
    "spark": ("pyspark==4.3.0", "pandas", "pyarrow"),
    "pathway": ("pathway==0.33.0", "opentelemetry-sdk<1.40"),
    "bytewax": ("bytewax==0.21.1", "orjson"),
    "quix": ("quixstreams==3.28.1",),
}


@dataclass(frozen=True)
class Engine:
    title: str
    module: str
    environment: str | None = None  # A key of PACKAGES; None is the harness's own.
    needs_java: bool = False
    udf_in_python: bool = True


ENGINES = {
    "tailrace": Engine("Tailrace", "benchmarks.tailrace_job"),
    "flink_sql": Engine(
        "Flink SQL", "benchmarks.rivals.flink_sql_job", "flink", True, udf_in_python=False
    ),
    "flink_java": Engine(
        "Flink Java", "benchmarks.rivals.flink_java_job", "flink", True, udf_in_python=False
    ),
    "pyflink": Engine("PyFlink", "benchmarks.rivals.pyflink_job", "flink", needs_java=True),
    "spark": Engine("Spark", "benchmarks.rivals.spark_job", "spark", needs_java=True),
    "pathway": Engine("Pathway", "benchmarks.rivals.pathway_job", "pathway"),
    "bytewax": Engine("Bytewax", "benchmarks.rivals.bytewax_job", "bytewax"),
    "duckdb": Engine("DuckDB (batch)", "benchmarks.rivals.duckdb_job", udf_in_python=False),
}


def install(engine: Engine, parent: Path) -> Path:
    """Return the engine's interpreter, having installed under `parent` whatever it lacks."""
    if engine.needs_java and not shutil.which("javac"):
        raise click.ClickException(
            f"{engine.title} needs JDK 25, and javac is not on the PATH. Install it, "
            "or leave out Flink and Spark by naming others with --engine."
        )
    if engine.environment is None:
        return Path(sys.executable)
    folder = parent / engine.environment
    python = folder / "bin" / "python"
    if not python.exists():
        uv("venv", "--clear", "--python", RIVALS_PYTHON, str(folder))
    uv("pip", "install", "--python", str(python), *PACKAGES[engine.environment])
    return python


def uv(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments]).returncode:
        raise click.ClickException(f"`uv {' '.join(arguments)}` failed, for the reason above.")

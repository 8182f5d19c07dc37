"""The folder in which the benchmarks keep their inputs, answers and rivals between runs."""

import shutil
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".bench"


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """A file or folder that `make` writes at its first use. It exists only once it is complete."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path

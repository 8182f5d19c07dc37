"""Pack a plan, and the local modules that it may need, for the slots.

The script's own functions and classes travel by value. Other modules are imported by name, so
those that are not installed travel as source.
"""

import io
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tailrace.client.launch import current_options
from tailrace.pickling import JobPickler
from tailrace_core.errors import JobBuildError
from tailrace_core.home import environments_folder
from tailrace_core.units import format_size
from tailrace_core.user_frames import is_user_module
from tailrace_operators.plan import Plan
from tailrace_proto.job_pb2 import JobCode

_MAX_CODE_BYTES = 512 << 20
_MAX_UNIMPORTED_BYTES = 16 << 20


def pickle_plan(plan: Plan) -> bytes:
    """Two pickles that share their objects: the plan, then its classes."""
    return _pickle(plan)[0]


def _pickle(plan: Plan) -> tuple[bytes, set[str]]:
    buffer = io.BytesIO()
    pickler = JobPickler(buffer)
    try:
        pickler.dump(plan)
    except Exception as error:
        culprit = next((step.name for step in plan if not _pickles(step)), "job")
        raise JobBuildError(
            f"The {culprit} refers to something that cannot be sent to another process ({error}). "
            "Make connections, locks and open files inside the function, or in its open()."
        ) from None
    pickler.dump(list(pickler.classes))
    return buffer.getvalue(), pickler.imports


def pack_code(plan: Plan) -> bytes:
    pickled, imports = _pickle(plan)
    if len(pickled) > _MAX_CODE_BYTES:
        raise JobBuildError(
            f"The job and the data that it refers to take {format_size(len(pickled))}; the limit "
            f"is {format_size(_MAX_CODE_BYTES)}. Read large data with tr.FileSource instead."
        )
    modules = {name: path.read_bytes() for name, path in _local_modules().items()}
    return JobCode(
        pickled_plan=pickled,
        modules=modules,
        requirements=current_options().requirements,
        imports=sorted(imports),
    ).SerializeToString()


def _pickles(value: object) -> bool:
    try:
        JobPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _local_modules() -> dict[str, Path]:
    """Source files by their path under an import root."""
    paths = sysconfig.get_paths()
    environments = str(environments_folder())
    installed = (paths["stdlib"], environments, *site.getsitepackages(), site.getusersitepackages())
    found: dict[str, Path] = {}
    packages: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(file, str) and file.endswith(".py") and is_user_module(name)):
            continue
        path = Path(file)
        if name.startswith("__") or file.startswith(installed) or not path.is_file():
            continue
        stem = name.replace(".", "/")
        if path.name == "__init__.py":
            packages[stem + "/"] = path.parent
            found[f"{stem}/__init__.py"] = path
        else:
            found[f"{stem}.py"] = path
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and Path(script).resolve().parent == Path(sys.path[0]).resolve():
        packages[""] = Path(sys.path[0])

    # A function may import its neighbours only when it is called.
    room = _MAX_UNIMPORTED_BYTES
    for prefix, folder in packages.items():
        for name, path in _importable(folder, prefix):
            if name not in found and (room := room - path.stat().st_size) >= 0:
                found[name] = path
    return found


def _importable(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.glob("*.py")):
        if path.stem.isidentifier() and path.is_file():
            yield prefix + path.name, path
    for marker in sorted(folder.glob("*/__init__.py")):
        if not marker.parent.is_symlink():
            yield from _importable(marker.parent, f"{prefix}{marker.parent.name}/")

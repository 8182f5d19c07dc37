"""Install a job's requirements into a folder of their own, once for each set of them.

Invariant: a folder has its final name only when it is complete, and holds no other version of a
library that Tailrace itself uses than the one it runs with.
"""

import hashlib
import importlib
import re
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from tailrace_core.errors import ConfigError
from tailrace_core.home import environments_folder
from tailrace_proto.job_pb2 import Requirements

_LONGEST_REASON = 2_000


def activate(requirements: Requirements, say: Callable[[str], None]) -> None:
    """Make them importable in this process, ahead of what is installed."""
    needs = metadata.requires("tailrace") or ()
    pins = _pins(re.split(r"[^\w.-]", need)[0] for need in needs if ";" not in need)
    digest = hashlib.sha256(requirements.SerializeToString(deterministic=True))
    digest.update(repr((sys.version, pins)).encode())
    folder = environments_folder() / digest.hexdigest()[:24]
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                say(f"Installing the job's requirements into {folder}.")
                _install(requirements, pins, folder)
    except OSError as error:
        raise ConfigError(
            f"Cannot keep the job's requirements in {folder.parent}: {error.strerror}. Set "
            "TAILRACE_HOME to a folder that can be written."
        ) from None
    sys.path.insert(0, str(folder))
    site.addsitedir(str(folder))
    importlib.invalidate_caches()


def _pins(names: Iterable[str]) -> list[str]:
    return sorted(f"{name}=={metadata.version(name)}" for name in set(names))


def _install(requirements: Requirements, pins: list[str], folder: Path) -> None:
    # Another version of a module that is already loaded would be installed, and then not used.
    owners = metadata.packages_distributions()
    loaded = _pins(name for module in list(sys.modules) for name in owners.get(module, ()))
    prefix = f"{folder.name}-draft-"
    for interrupted in folder.parent.glob(f"{prefix}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=prefix) as name:
        draft = Path(name)
        (draft / "files").mkdir()
        (draft / "target").mkdir()
        for file_name, content in requirements.files.items():
            (draft / "files" / Path(file_name).name).write_bytes(content)
        inputs = {
            "requirements": list(requirements.lines),
            "constraints": pins + loaded,
            "excludes": ["tailrace"],
        }
        for kind, entries in inputs.items():
            (draft / kind).write_text("\n".join(entries))
        command = [sys.executable, "-P", "-m", "uv", "pip", "install", "--quiet", "--color=never"]
        command += [f"--python={sys.executable}", "--target=target", "--compile-bytecode"]
        command += [f"--{kind}={kind}" for kind in inputs]
        done = subprocess.run(
            command, cwd=draft, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise ConfigError(
                "The job's requirements cannot be installed. They must agree with the versions of "
                f"the libraries that Tailrace runs with.\n{done.stderr.strip()[-_LONGEST_REASON:]}"
            )
        (draft / "target").rename(folder)

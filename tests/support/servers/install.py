"""Install servers into .servers/ with the machine's package tools.

Invariant: a server counts as installed only once its whole installation has succeeded.
"""

import shutil
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[3] / ".servers"


class CannotInstall(Exception):
    pass


class Installable(ABC):
    name: str
    packages: tuple[str, ...]
    """What `install` fetches. A change to it installs them again."""

    @classmethod
    def home(cls):
        return ROOT / cls.name

    @classmethod
    @abstractmethod
    def install(cls):
        """Fill `home()`, or raise CannotInstall."""


def ensure_installed(server):
    ROOT.mkdir(exist_ok=True)
    with FileLock(ROOT / f"{server.name}.lock"):
        if why_missing(server) is None:
            return
        print(f"Installing {server.name} into {server.home()}", flush=True)
        shutil.rmtree(server.home(), ignore_errors=True)
        server.home().mkdir()
        try:
            server.install()
        except CannotInstall as error:
            (server.home() / "failure").write_text(str(error))
        else:
            (server.home() / "installed").write_text(" ".join(server.packages))


def why_missing(server):
    """The reason that `server` cannot be used, or None."""
    installed, failure = server.home() / "installed", server.home() / "failure"
    if installed.exists() and installed.read_text() == " ".join(server.packages):
        return None
    if failure.exists():
        return f"{server.name} could not be installed: {failure.read_text()}."
    return f"{server.name} is not installed: run `make servers`."


def from_conda_forge(home, packages):
    """Put the packages' programs in `home`/env/bin."""
    channel = ["--override-channels", "-c", "conda-forge"]
    _run(home, "micromamba", "create", "-y", "-q", "-p", home / "env", *channel, *packages)


def from_debian(home, packages):
    """Unpack the packages into `home`/root, which needs no rights and starts no service."""
    (home / "lists/partial").mkdir(parents=True)
    private = ("-o", f"Dir::State::Lists={home / 'lists'}", "-o", f"Dir::Cache={home / 'lists'}")
    _run(home, "apt-get", *private, "update")
    _run(home, "apt-get", *private, "download", *packages)
    shutil.rmtree(home / "lists")
    for archive in home.glob("*.deb"):
        _run(home, "dpkg", "--extract", archive, "root")
        archive.unlink()


def from_maven(home, artifacts, without=()):
    """Put each `group:artifact:version` and all that it needs in `home`/jars.

    `without` has the ids of repositories that the artifacts name, but that must not be asked.
    """
    _require("java")
    dependency = (
        "<dependency><groupId>{}</groupId><artifactId>{}</artifactId>"
        "<version>{}</version></dependency>"
    )
    dependencies = "".join(dependency.format(*artifact.split(":")) for artifact in artifacts)
    disabled = "".join(
        f"<repository><id>{name}</id><url>file:unused</url>"
        "<releases><enabled>false</enabled></releases></repository>"
        for name in without
    )
    (home / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>tailrace</groupId>"
        "<artifactId>server</artifactId><version>1</version>"
        f"<repositories>{disabled}</repositories>"
        f"<dependencies>{dependencies}</dependencies></project>"
    )
    goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", "-DoutputDirectory=jars"]
    _run(home, "mvn", "--batch-mode", "--quiet", *goal)


def _require(program):
    if shutil.which(program) is None:
        raise CannotInstall(f"it needs `{program}` on PATH")


def _run(home, program, *arguments):
    _require(program)
    log = home / "install.log"
    with log.open("ab") as output:
        status = subprocess.call([program, *arguments], cwd=home, stdout=output, stderr=output)
    if status:
        raise CannotInstall(f"`{program}` failed, see {log}")

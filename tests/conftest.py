"""Fixtures for every suite: real servers, stores on them, and a home folder of the test's own.

Invariant: a skipped test is named in the summary, and under CI=true it fails the run.
"""

import os
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support.cluster import cluster, shell  # noqa: F401
from tests.support.servers import (
    Hdfs,
    Kafka,
    Kubernetes,
    MariaDB,
    Minio,
    MySQL,
    Postgres,
    ZooKeeper,
)
from tests.support.servers.install import why_missing
from tests.support.servers.server import Server

# Without this, an S3 client that lacks keys asks the cloud's metadata address for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keep fixtures that outlive a test away from the developer's own token and cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAILRACE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("TAILRACE_TOKEN", raising=False)
        patch.delenv("TAILRACE_JOBMANAGER", raising=False)
        yield


@pytest.fixture(autouse=True)
def tailrace_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TAILRACE_HOME", str(home))
    return home


def _serve(kind, tmp_path_factory):
    if reason := why_missing(kind):
        pytest.skip(reason)
    with kind(tmp_path_factory.mktemp(kind.name)) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    yield from _serve(Minio, tmp_path_factory)


@pytest.fixture(scope="session")
def hdfs(tmp_path_factory):
    yield from _serve(Hdfs, tmp_path_factory)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    yield from _serve(Postgres, tmp_path_factory)


@pytest.fixture(scope="session")
def mysql(tmp_path_factory):
    yield from _serve(MySQL, tmp_path_factory)


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    yield from _serve(MariaDB, tmp_path_factory)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    yield from _serve(Kafka, tmp_path_factory)


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    yield from _serve(ZooKeeper, tmp_path_factory)


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    yield from _serve(Kubernetes, tmp_path_factory)


@dataclass(frozen=True)
class Store:
    kind: str
    url: str
    """A folder that does not exist yet."""
    config: dict[str, str]
    server: Server | None


@pytest.fixture(params=["local", "s3", "hdfs", "webhdfs"])
def store(request, tmp_path):
    """Each kind of store. For fewer: `parametrize("store", ["s3"], indirect=True)`."""
    kind = request.param
    if kind == "local":
        return Store(kind, str(tmp_path / "store"), {}, None)
    if kind == "s3":
        server = request.getfixturevalue("minio")
        return Store(kind, f"s3://{server.new_bucket()}/store", dict(server.config), server)
    server = request.getfixturevalue("hdfs")
    root = {"hdfs": server.url, "webhdfs": server.web_url}[kind]
    return Store(kind, f"{root}/{uuid.uuid4().hex}/store", {}, server)


def _skips(config):
    """How many tests were skipped, by file and reason. Empty in a pytest-xdist worker."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    reports = reporter.stats.get("skipped", []) if reporter else []
    return Counter(
        (report.nodeid.partition("::")[0], report.longrepr[2].removeprefix("Skipped: "))
        for report in reports
    )


def _skips_are_failures():
    return os.environ.get("CI", "").lower() == "true"


def pytest_sessionfinish(session):
    if _skips_are_failures() and _skips(session.config) and not session.exitstatus:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if skips := _skips(config):
        title = "skipped, which fails a CI run" if _skips_are_failures() else "skipped"
        terminalreporter.section(title, yellow=True)
        for (suite, reason), count in sorted(skips.items()):
            terminalreporter.line(f"{suite}: {count} skipped. {reason}")

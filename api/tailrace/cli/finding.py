"""Find the JobManagers that a command means, and a job among them.

Invariant: with no address given, only a JobManager that this user started is ever called.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
from click.core import ParameterSource

from tailrace.cli import flags
from tailrace.client import contacts
from tailrace.client.connection import Connection, NoSuchJob, Unreachable
from tailrace_core.errors import ClusterError
from tailrace_core.home import cluster_token, tailrace_home
from tailrace_core.job_states import ENDED
from tailrace_proto.client_pb2 import JobStatus, ListRequest


def local_jobmanagers_folder() -> Path:
    return tailrace_home() / "running"


@contextmanager
def jobmanagers(address: str | None) -> Iterator[list[Connection]]:
    """That of -m alone; else those embedded in this folder, then the default cluster's."""
    source = click.get_current_context().get_parameter_source("address")
    config = flags.connection_config()
    found: list[contacts.Contact] = []
    if source is not ParameterSource.COMMANDLINE:
        found += contacts.living(contacts.EMBEDDED_CONTACTS).values()
    if not (address or config.highly_available):
        found += contacts.living(local_jobmanagers_folder()).values()
    # By address, because in the user's home the two folders are one.
    tokens: dict[str | None, str] = {}
    for contact in found:
        peers = [peer for peer in found if contact.cluster and peer.cluster == contact.cluster]
        tokens[",".join(peer.address for peer in peers) or contact.address] = contact.token
    if address or config.highly_available:
        tokens.setdefault(address, "")
    if not tokens:
        raise ClusterError(
            "No cluster is running on this machine, and no job embedded in this folder. Name a "
            "cluster with -m HOST:PORT, or start one with `tailrace cluster start`."
        )
    with ExitStack() as stack:
        yield [
            # Only an embedded run has a token of its own, and no setting applies to it.
            stack.enter_context(
                Connection(address, token or cluster_token(), None if token else config)
            )
            for address, token in tokens.items()
        ]


@contextmanager
def job(address: str | None, id_or_name: str | None) -> Iterator[tuple[Connection, JobStatus]]:
    """The live job of that id or name, else the latest. With neither, the only live job."""
    with jobmanagers(address) as connections:
        if id_or_name is None:
            yield _only_live_job(connections)
            return
        matches: list[tuple[Connection, JobStatus]] = []
        errors: list[ClusterError] = []
        for connection in connections:
            try:
                matches.append((connection, connection.status(id_or_name)))
            except (NoSuchJob, Unreachable) as error:
                errors.append(error)
        if not matches:
            raise errors[-1]
        live = [match for match in matches if match[1].state not in ENDED]
        if len(live) > 1:
            ids = ", ".join(f"{status.id} on {connection.address}" for connection, status in live)
            raise ClusterError(f"Several jobs are named {id_or_name!r}: {ids}. Give the id.")
        yield max(live or matches, key=lambda match: match[1].started_ms)


def _only_live_job(connections: list[Connection]) -> tuple[Connection, JobStatus]:
    live = [(to, each) for to in connections for each in to.call(to.jobs.List, ListRequest()).jobs]
    if not live:
        raise click.UsageError("No job is running. Name one that `tailrace list -a` shows.")
    if len(live) > 1:
        names = ", ".join(repr(status.name) for _, status in live)
        raise click.UsageError(f"Several jobs are running. Name one: {names}.")
    return live[0]

"""`tailrace jobmanager` and `tailrace taskmanager`: the two servers, in the foreground.

Invariant: SIGTERM and Ctrl-C end either in good order, with status 0 and checkpoints kept.
The first SIGTERM has a TaskManager hand its jobs over first.
"""

import os
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import click

from tailrace.cli import flags

if TYPE_CHECKING:
    from tailrace_core.config import Config

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@click.command()
@flags.settings
def jobmanager(config_file: str | None, defines: tuple[str, ...]) -> None:
    """Run a JobManager, which schedules jobs and checkpoints.

    It listens on 127.0.0.1:6123 unless configured. Every caller needs its token: TAILRACE_TOKEN,
    or else the file ~/.tailrace/token, which is made on first start.

    \b
    Example:
      tailrace jobmanager -D jobmanager.bind-host=0.0.0.0 -D state.checkpoints.dir=s3://bucket/chk
    """
    config = flags.whole_config(config_file, defines)
    _serve_until_signalled(config, _run_jobmanager(config))


@click.command()
@flags.address(otherwise="jobmanager.rpc.address and .port")
@click.option(
    "--slots", type=flags.COUNT, metavar="N", help="Default: taskmanager.numberOfTaskSlots."
)
@flags.settings
def taskmanager(
    address: str | None, slots: int | None, config_file: str | None, defines: tuple[str, ...]
) -> None:
    """Run a TaskManager, whose slots do the work.

    Each slot is a process. It waits for the JobManager whenever that is away. With high
    availability set, it follows the leader. SIGTERM moves its jobs away through a checkpoint.

    \b
    Example:
      tailrace taskmanager -m 127.0.0.1:6123 --slots 4
    """
    from tailrace_core import home, options, rpc
    from tailrace_taskmanager.local_folders import LocalFolders
    from tailrace_taskmanager.supervisor import Supervisor
    from tailrace_taskmanager.template import Template

    config = flags.whole_config(config_file, defines)
    address = address or rpc.host_port(
        config[options.JOBMANAGER_ADDRESS], config[options.JOBMANAGER_PORT]
    )
    if config.highly_available:
        address = None
    # On one machine, a TaskManager may well start before the JobManager has made the token.
    token = home.cluster_token(create=True)
    # A slot would spend longer on importing S3's libraries than on the rest of a small recovery.
    directory = config[options.CHECKPOINTS_DIR] or config[options.HA_STORAGE_DIR] or ""
    modules = ["tailrace_core.storage.s3"] if directory.startswith(("s3://", "s3a://")) else []
    with closing(LocalFolders(config)) as folders, closing(Template(*modules)) as template:
        supervisor = Supervisor(config, token, folders, slots or config[options.TASK_SLOTS])
        _serve_until_signalled(config, supervisor.run(address, template), supervisor.drain)


async def _run_jobmanager(config: Config) -> None:
    import logging

    from tailrace.cli.finding import local_jobmanagers_folder
    from tailrace.client.contacts import Contact
    from tailrace_core import home, options, rpc
    from tailrace_core.config import Config
    from tailrace_jobmanager.server import JobManager

    # Not the working directory: jobs must resume wherever the JobManager is started next.
    config = Config({options.JOBMANAGER_DIR.key: home.tailrace_home()}).merged(config)
    server = JobManager(config, home.cluster_token(create=True), keeps_jobs=True)
    port = await server.start()
    host = config[options.JOBMANAGER_BIND_HOST]
    contact_file = local_jobmanagers_folder() / f"jobmanager-{os.getpid()}.json"
    try:
        # A home that cannot be written only means that commands need -m.
        with suppress(OSError):
            address = rpc.host_port(_LOOPBACK_OF_WILDCARD.get(host, host), port)
            cluster = config[options.CLUSTER_ID] if config.highly_available else ""
            Contact.of(os.getpid(), address, cluster=cluster).write(contact_file)
        logging.info("The web UI is at %s (`tailrace ui` signs in).", server.web_url)
        logging.info("The JobManager listens on %s.", rpc.host_port(host, port))
        await server.serve()
    finally:
        await server.stop()
        with suppress(OSError):
            contact_file.unlink()


def _serve_until_signalled(
    config: Config,
    server: Coroutine[None, None, None],
    drain: Callable[[], Coroutine[None, None, None]] | None = None,
) -> None:
    import asyncio
    import signal

    from tailrace_core.logs import log_to_stderr

    async def serve() -> None:
        task = asyncio.create_task(server)
        draining: list[asyncio.Task[None]] = []

        def terminate() -> None:
            if drain is None or draining:
                task.cancel()
            else:
                draining.append(asyncio.create_task(drain()))
                draining[0].add_done_callback(lambda _: task.cancel())

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, task.cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
        with suppress(asyncio.CancelledError):
            await task

    log_to_stderr(config)
    asyncio.run(serve())

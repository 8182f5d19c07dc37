"""The flags that several commands share.

Invariant: an error about -D never repeats its value, which may be a secret.
"""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tailrace.client.address import ADDRESS_VARIABLE, CONFIG_VARIABLE, checked_address
from tailrace_core.errors import ConfigError, TailraceError

if TYPE_CHECKING:
    from tailrace_core.config import Config


COUNT = click.IntRange(1, 32768)


def text(given: str) -> str:
    """The type of an argument that is sent to a JobManager."""
    try:
        given.encode()
    except UnicodeEncodeError:
        raise click.BadParameter("It holds bytes that are not UTF-8.") from None
    return given


def _check_address(_: click.Context, __: click.Parameter, address: str | None) -> str | None:
    try:
        return checked_address(address)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def address[Command: Callable[..., Any]](otherwise: str) -> Callable[[Command], Command]:
    return click.option(
        "-m",
        "--jobmanager",
        "address",
        metavar="HOST:PORT",
        type=text,
        envvar=ADDRESS_VARIABLE,
        callback=_check_address,
        help="The JobManager's RPC address, or several with commas. "
        f"Default: ${ADDRESS_VARIABLE}, else {otherwise}.",
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def settings[Command: Callable[..., Any]](command: Command, **how: Any) -> Command:
    file = click.option(
        "--config",
        "config_file",
        type=click.Path(exists=True, dir_okay=False),
        envvar=CONFIG_VARIABLE,
        help=f"A YAML file of settings, such as a flink-conf.yaml. Default: ${CONFIG_VARIABLE}.",
        **how,
    )
    defines = click.option(
        "-D",
        "defines",
        metavar="KEY=VALUE",
        type=text,
        multiple=True,
        help="A setting. Beats the file.",
        **how,
    )
    return file(defines(command))


def cluster[Command: Callable[..., Any]](otherwise: str) -> Callable[[Command], Command]:
    """-m, and the settings that `connection_config` gives, for TLS and high availability."""

    def keep(context: click.Context, parameter: click.Parameter, value: object) -> None:
        context.meta[str(parameter.name)] = value

    return lambda command: address(otherwise)(settings(command, expose_value=False, callback=keep))


among_jobs = cluster(otherwise="this machine's cluster and jobs embedded in this folder")


def job_names(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """For shell completion, which has no way to show an error."""
    from tailrace.cli import finding
    from tailrace_proto.client_pb2 import ListRequest

    try:
        with context, finding.jobmanagers(context.params.get("address")) as connections:
            lists = [
                each.call(each.jobs.List, ListRequest(include_ended=True)) for each in connections
            ]
    except TailraceError:
        return []
    # A shell takes each candidate for a word, and does not quote it.
    words = {
        j.name if re.fullmatch(r"[\w.-]+", j.name) else j.id for each in lists for j in each.jobs
    }
    return sorted(word for word in words if word.startswith(typed))


job = click.argument("job", type=text, shell_complete=job_names)
optional_job = click.argument("job", type=text, required=False, shell_complete=job_names)


def connection_config() -> Config:
    from tailrace.client.launch import file_config

    given = click.get_current_context().meta
    return file_config(given.get("config_file")).merged(defined_config(given.get("defines", ())))


def defined_config(defines: Sequence[str]) -> Config:
    from tailrace.client.launch import with_absolute_folders
    from tailrace_core.config import Config

    config = Config()
    for define in defines:
        key, equals, value = define.partition("=")
        if not (key and equals):
            raise click.UsageError("-D takes KEY=VALUE, as in -D state.backend=rocksdb.")
        config = config.merged(Config({key.strip(): value}))
    return with_absolute_folders(config)


def whole_config(path: str | None, defines: Sequence[str]) -> Config:
    """For a command that runs no script, whose code would come between the two."""
    from tailrace.client.launch import file_config, name_ignored_keys

    config = file_config(path).merged(defined_config(defines))
    name_ignored_keys(config)
    return config

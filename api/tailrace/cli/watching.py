"""The commands that show what a job does, beyond its status: its log, its plan and its page."""

import os
from typing import TYPE_CHECKING

import click

from tailrace.cli import flags, output

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tailrace_proto.job_pb2 import JobGraph, StepInfo

_COLOURS = {"WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


@click.command()
@flags.among_jobs
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="Only the last N.")
@flags.as_json
@flags.optional_job
def logs(
    address: str | None, follow: bool, lines: int | None, as_json: bool, job: str | None
) -> None:
    """Show a job's events and failures, and what its code prints and logs.

    With --json, each entry is one line.

    \b
    Examples:
      tailrace logs -f my-job
      tailrace logs --json -n 20 my-job
    """
    import json

    from tailrace.cli import finding
    from tailrace.client.wording import printable

    with finding.job(address, job) as (connection, found):
        for number, batch in enumerate(connection.logs(found.id, follow)):
            skipped = 0 if number or lines is None else max(0, len(batch.entries) - lines)
            for entry in batch.entries[skipped:]:
                if as_json:
                    click.echo(json.dumps(output.plain(entry)))
                    continue
                who = f"subtask {entry.subtask}" if entry.HasField("subtask") else "job"
                text = printable(entry.text).replace("\n", "\n    ")
                line = f"{output.clock(entry.time_ms)} {entry.level:<7} {who:<9} {text}"
                click.secho(line, fg=_COLOURS.get(entry.level))


@click.command(context_settings={"allow_interspersed_args": False})
@flags.among_jobs
@flags.as_json
@click.argument("target", type=flags.text, metavar="JOB|SCRIPT")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def plan(address: str | None, as_json: bool, target: str, arguments: tuple[str, ...]) -> None:
    """Show a job's steps, with their ids and how rows travel between them.

    A script is run up to its first execute(), whose job is shown and not started.

    \b
    Examples:
      tailrace plan job.py --day 2026-01-31
      tailrace plan --json my-job
    """
    from tailrace.cli import finding, job_views, run
    from tailrace.client import launch
    from tailrace_core.errors import TailraceError

    def show(name: str, steps: Sequence[StepInfo], as_json: bool = as_json) -> None:
        if as_json:
            output.print_json({"name": name, "steps": [output.plain(step) for step in steps]})
        else:
            job_views.show_plan(steps)

    if target.endswith(".py") and not os.path.isfile(target):
        raise click.UsageError(f"There is no script {target}. For a job of that name, give its id.")
    if not target.endswith(".py"):
        if set(arguments) - {"--json"}:
            raise click.UsageError(f"There is no script {target}. For a job, put the flags first.")
        with finding.job(address, target) as (_, found):
            return show(found.name, found.steps, as_json or bool(arguments))

    graphs: list[JobGraph] = []
    options = launch.LaunchOptions(
        address=address, command_config=flags.connection_config(), instead_of_running=graphs.append
    )
    with launch.launching(options):
        run.run_script(target, arguments)
    if not graphs:
        raise TailraceError(f"{target} ended without calling env.execute().")
    show(graphs[0].name, graphs[0].steps)


@click.command()
@flags.among_jobs
@click.option("--open", "in_browser", is_flag=True, help="Open it in your browser too.")
@flags.as_json
@flags.optional_job
def ui(address: str | None, in_browser: bool, as_json: bool, job: str | None) -> None:
    """Print a link that signs in to the web UI, for 12 hours.

    \b
    Example:
      tailrace ui my-job
    """
    from tailrace.cli import finding

    if job:
        with finding.job(address, job) as (connection, found):
            urls = [connection.page_url(found.id, signs_in=True)]
    else:
        with finding.jobmanagers(address) as connections:
            urls = [connection.page_url("", signs_in=True) for connection in connections]
    if as_json:
        output.print_json([{"url": url} for url in urls])
    else:
        output.say("\n".join(urls))
    if in_browser:
        click.launch(urls[0])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and job names.

    \b
    Examples:
      eval "$(tailrace completion bash)"       in ~/.bashrc; likewise for zsh
      tailrace completion fish > ~/.config/fish/completions/tailrace.fish
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "tailrace", "_TAILRACE_COMPLETE", f"{shell}_source")

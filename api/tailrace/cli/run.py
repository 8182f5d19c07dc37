"""`tailrace run`: run a job's script as Python would, with the flags there for it to find.

Invariant: whatever follows the script's name is the script's own.
"""

import os
import sys
import types
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tailrace.cli import flags
from tailrace_core.errors import TailraceError

if TYPE_CHECKING:
    from tailrace_proto.job_pb2 import Requirements

_FLAGS_OFTEN_MISPLACED = ("-m", "-s", "--fresh", "--check", "--allow-replay", "--requirements")


@click.command(context_settings={"allow_interspersed_args": False})
@flags.address(otherwise="run embedded")
@click.option("-d", "--detached", is_flag=True, help="Print the job's id and return. Needs -m.")
@click.option("-p", "--parallelism", type=flags.COUNT, metavar="N", help="Beats the job's own.")
@click.option("--fresh", is_flag=True, help="Start from the beginning, not where it left off.")
@click.option(
    "-s",
    "--from-savepoint",
    type=flags.text,
    metavar="PATH",
    help="A savepoint or retained checkpoint.",
)
@click.option(
    "-n",
    "--allow-non-restored-state",
    "drop_state",
    is_flag=True,
    help="With -s: drop state for which the job has no step.",
)
@click.option("--allow-replay", is_flag=True, help="With -s: allow output to be written again.")
@click.option("--check", is_flag=True, help="Build, deploy and restore the job, but run nothing.")
@click.option(
    "--requirements",
    type=click.Path(exists=True, dir_okay=False),
    help="A requirements.txt to install for the script and its slots.",
)
@flags.settings
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    address: str | None,
    detached: bool,
    parallelism: int | None,
    fresh: bool,
    from_savepoint: str | None,
    drop_state: bool,
    allow_replay: bool,
    check: bool,
    requirements: str | None,
    config_file: str | None,
    defines: tuple[str, ...],
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a job's script.

    Flags go before SCRIPT; what follows it is passed to the script. A job that did not finish
    resumes from its last checkpoint.

    \b
    Examples:
      tailrace run -p 2 job.py --day 2026-01-31
      tailrace run -m 127.0.0.1:6123 -d -D state.checkpoints.dir=s3://bucket/chk job.py
      tailrace run -s savepoints/savepoint-1a2b --check job.py
    """
    from tailrace.client.session import head_start

    if detached and not (address or flags.whole_config(config_file, defines).highly_available):
        raise click.UsageError(
            "-d needs a cluster, since an embedded job ends with this command. Name one with "
            "-m HOST:PORT; `tailrace cluster start` starts one here."
        )
    if from_savepoint == "":
        raise click.UsageError("-s is empty. Give it the path of a savepoint, or leave it out.")
    if (drop_state or allow_replay) and not from_savepoint:
        raise click.UsageError("-n and --allow-replay apply to a savepoint: name it with -s PATH.")
    with nullcontext() if address else head_start():
        from tailrace.client import launch
        from tailrace_core.storage import absolute_url

        if parallelism:
            defines += (f"parallelism.default={parallelism}",)
        options = launch.LaunchOptions(
            address=address,
            detached=detached,
            fresh=fresh,
            restore_from=from_savepoint and absolute_url(from_savepoint),
            drop_unclaimed_state=drop_state,
            allow_replay=allow_replay,
            check_only=check,
            file_config=launch.file_config(config_file),
            command_config=flags.defined_config(defines),
            requirements=_installed(requirements) if requirements else None,
        )
        with launch.launching(options) as launched:
            run_script(script, arguments)
    if not launched.jobs_submitted and {"-h", "--help"}.isdisjoint(arguments):
        raise TailraceError(
            f"{script} ended without running a job. Call env.execute() once its sinks are added."
        )


def _installed(path: str) -> Requirements:
    """The script needs them too, to build the job."""
    from tailrace.client.requirements import read_requirements
    from tailrace_core.environments import activate

    requirements = read_requirements(path)
    if requirements.lines:
        activate(requirements, say=lambda text: click.echo(text, err=True))
    return requirements


def run_script(script: str, arguments: tuple[str, ...]) -> None:
    """Returns if the script succeeds, and else exits as `python script` would."""
    import signal

    from tailrace.client import uncaught

    for flag in _FLAGS_OFTEN_MISPLACED:
        if flag in arguments:
            click.echo(f"{flag} goes to {script}. If it is for Tailrace, put it first.", err=True)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    path = os.path.abspath(script)
    # Not runpy, which would overwrite argv[0] and take the module away before exit handlers run.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except SystemExit as leaving:
        if leaving.code:
            raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except TailraceError as error:
        uncaught.show(error, error.__traceback__)
        sys.exit(1)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != path:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)

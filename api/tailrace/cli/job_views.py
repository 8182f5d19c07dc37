"""Jobs and their checkpoints, laid out for a person."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import click

from tailrace.cli.output import clock, say, table
from tailrace.client.result import JobResult, describe_failure
from tailrace.client.wording import counted, printable, rounded
from tailrace_core.units import format_duration, format_size
from tailrace_proto import client_pb2
from tailrace_proto.client_pb2 import CheckpointStatus, Finding, JobStatus, SlotStatus
from tailrace_proto.job_pb2 import StepInfo, StepMetrics

_COLOURS = {Finding.NOTE: "blue", Finding.WARNING: "yellow", Finding.CRITICAL: "red"}
_ROUTINGS = {"BY_KEY": " (by key)", "BROADCAST": " (broadcast)", "SINGLE": " (to one subtask)"}


def show_jobs(jobs: Sequence[JobStatus]) -> None:
    headings = ["ID", "NAME", "STATE", ">PARALLELISM", "STARTED", ">DURATION", ">RESTARTS"]
    headings.append("HEALTH")
    rows = []
    for job in jobs:
        result = JobResult.of(job)
        timing = [clock(job.started_ms), format_duration(result.seconds)]
        rows.append([job.id, job.name, result.state, job.parallelism, *timing, job.restarts])
        rows[-1].append(_health(job))
    table(headings, rows)


def show_checkpoints(checkpoints: Sequence[CheckpointStatus]) -> None:
    table(
        [
            ">ID",
            "STATE",
            "TRIGGERED",
            ">DURATION",
            ">ALIGNMENT",
            ">PAUSE",
            ">SIZE",
            ">UPLOADED",
            "PATH OR FAILURE",
        ],
        (
            [
                str(checkpoint.id),
                CheckpointStatus.State.Name(checkpoint.state),
                clock(checkpoint.triggered_ms),
                f"{checkpoint.duration_ms:,.0f} ms",
                f"{checkpoint.alignment_ms:,.0f} ms",
                f"{checkpoint.pause_ms:,.0f} ms",
                format_size(checkpoint.full_bytes),
                format_size(checkpoint.uploaded_bytes),
                checkpoint.failure or checkpoint.savepoint_path or checkpoint.path,
            ]
            for checkpoint in checkpoints
        ),
    )


def show_plan(steps: Sequence[StepInfo]) -> None:
    def inputs(step: StepInfo) -> str:
        edges = zip(step.inputs, step.routings, strict=True)
        return ", ".join(step_id + _ROUTINGS.get(routing, "") for step_id, routing in edges)

    table(
        ["ID", "STEP", "INPUTS", "KEEPS STATE", "READS OR WRITES"],
        (
            [s.id, s.name, inputs(s) or "-", "yes" if s.state_signature else "-", s.location]
            for s in steps
        ),
    )


def show_status(job: JobStatus) -> None:
    for label, text in _facts(job).items():
        if text:
            say(f"{label + ':':<17}{text}")
    for finding in job.findings:
        severity = Finding.Severity.Name(finding.severity).capitalize()
        label = click.style(f"{severity + ':':<17}", fg=_COLOURS[finding.severity], bold=True)
        click.echo(f"\n{label}{printable(finding.text)}\n{'':<17}{printable(finding.cure)}")
    if job.failure.traceback:
        say(f"\n{job.failure.traceback.rstrip()}")
    say()
    metrics = {step.step_id: step for step in job.metrics}
    table(
        [
            *("STEP", "ID", ">ROWS IN", ">ROWS OUT", ">ROWS/S", ">BUSY", ">BACKPRESSURED"),
            *(">LATE", ">REJECTED", ">STATE", "WATERMARK"),
        ],
        ([s.name, s.id, *_figures(metrics.get(s.id, StepMetrics()))] for s in job.steps),
    )
    for step in job.metrics:
        if step.gauges:
            say(f"\n{step.step_id}: " + ", ".join(_gauge(*g) for g in sorted(step.gauges.items())))
    if own := sorted([*job.counters.items(), *job.gauges.items()]):
        say("\nOwn metrics: " + ", ".join(f"{name} {value:,.15g}" for name, value in own))
    if job.slots:
        say()
        table(
            [">SLOT", "TASKMANAGER", "HOST", ">PID", "DOING"],
            map(_slot_row, job.slots),
        )
    remarks = [f"Notice: {notice.text}" for notice in job.notices]
    if remarks:
        say("\n" + "\n".join(remarks))


def _facts(job: JobStatus) -> dict[str, str]:
    result, last = JobResult.of(job), job.last_checkpoint
    failure_label = "Failure" if job.state == client_pb2.FAILED else "Last restart"
    return {
        "Job": f"{job.name} ({job.id})",
        "State": result.state,
        "Health": "" if job.ended_ms else _health(job),
        "Waiting for": job.waiting_for,
        "Started": f"{clock(job.started_ms)}, ran for {format_duration(result.seconds)}",
        "Parallelism": str(job.parallelism),
        "Backend": job.backend,
        "Checkpoints": f"{job.checkpoints_completed} completed, {job.checkpoints_failed} failed",
        "Last checkpoint": f"{last.id}, {format_size(last.full_bytes)} {last.path}".rstrip()
        if job.HasField("last_checkpoint")
        else "",
        "Restarts": counted(job.restarts, "time") if job.restarts else "",
        failure_label: describe_failure(job.failure),
    }


def _health(job: JobStatus) -> str:
    if job.ended_ms:
        return "-"
    kinds = (finding.kind for finding in job.findings if finding.severity != Finding.NOTE)
    untroubled = "healthy" if job.state == client_pb2.RUNNING else "-"
    return ", ".join(dict.fromkeys(kinds)).replace("_", " ") or untroubled


def _slot_row(slot: SlotStatus) -> list[object]:
    doing = "responding" if slot.pid else "starting"
    doing = f"stuck in {slot.stuck_at}" if slot.stuck_at else doing
    return [slot.subtask, slot.taskmanager_id, slot.host, str(slot.pid or "-"), doing]


def _figures(step: StepMetrics) -> list[object]:
    rate = rounded(step.rows_in_per_second or step.rows_out_per_second)
    load = [rate, f"{step.busy:.0%}", f"{step.backpressured:.0%}"]
    counts = [step.rows_in, step.rows_out, *load, step.late_rows, step.rejected_rows]
    return [*counts, format_size(step.state_bytes) if step.state_bytes else "-", _watermark(step)]


def _gauge(name: str, value: float) -> str:
    what, _, unit = name.rpartition("_")
    shown = {"bytes": format_size(int(value)), "seconds": format_duration(value)}
    return f"{what.replace('_', ' ')} {shown.get(unit, f'{value:,.0f} {unit}')}"


def _watermark(step: StepMetrics) -> str:
    if not step.HasField("watermark"):
        return "-"
    try:
        time = datetime(1970, 1, 1) + timedelta(microseconds=step.watermark)
    except OverflowError:
        return "end of input" if step.watermark > 0 else "-"
    return f"{time.isoformat(timespec='milliseconds')}Z"

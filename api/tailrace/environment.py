"""Where a job is configured, built and run."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace import checks
from tailrace.backends import StateBackend
from tailrace.cdc import table_stream
from tailrace.client.launch import current_options
from tailrace.given_rows import to_frame
from tailrace.graph import Node
from tailrace.sources import source_stream
from tailrace.stream import Stream
from tailrace.upserts import applied_by_key
from tailrace_connectors.cdc.source import TableRequest
from tailrace_connectors.frames import FrameSource
from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import DataError, JobBuildError
from tailrace_core.units import Duration
from tailrace_operators.sink import Sink
from tailrace_operators.source import Source

if TYPE_CHECKING:
    from tailrace.client.handle import JobHandle
    from tailrace.client.result import JobResult


class StreamExecutionEnvironment:
    """`config` takes config keys. The command line beats it, and it beats the config file."""

    def __init__(
        self, parallelism: int | None = None, config: Mapping[str, Any] | None = None
    ) -> None:
        self._in_code = Config(config)
        self._set({options.PARALLELISM.key: parallelism})
        self.sinks: list[Node] = []
        self.shared_streams: dict[object, Stream] = {}

    @property
    def config(self) -> Config:
        """The settings in force: the command line's, over the code's, over the file's."""
        launch = current_options()
        return launch.file_config.merged(self._in_code).merged(launch.command_config)

    def set_parallelism(self, parallelism: int) -> StreamExecutionEnvironment:
        """How many subtasks every step has."""
        return self._set({options.PARALLELISM.key: parallelism})

    def set_state_backend(self, backend: StateBackend) -> StreamExecutionEnvironment:
        """Where keyed state lives, and where its checkpoints go."""
        if not isinstance(backend, StateBackend):
            raise JobBuildError(
                "set_state_backend takes tr.RocksDBStateBackend(...), tr.FsStateBackend(...) or "
                f"tr.MemoryStateBackend(), not {backend!r}."
            )
        return self._set(backend.settings)

    def enable_checkpointing(
        self,
        interval: Duration | None = None,
        timeout: Duration | None = None,
        min_pause: Duration | None = None,
        tolerable_failures: int | None = None,
    ) -> StreamExecutionEnvironment:
        """Checkpoints are always on; this sets their timing."""
        return self._set(
            {
                options.CHECKPOINT_INTERVAL.key: interval,
                options.CHECKPOINT_TIMEOUT.key: timeout,
                options.CHECKPOINT_MIN_PAUSE.key: min_pause,
                options.TOLERABLE_FAILED_CHECKPOINTS.key: tolerable_failures,
            }
        )

    def from_source(
        self,
        source: Source | TableRequest,
        event_time: str | pl.Expr | None = None,
        max_delay: Duration | None = None,
        idle_timeout: Duration = "1min",
        max_ahead: Duration | None = None,
    ) -> Stream:
        """`max_delay` is how far a row may trail the latest one of its split."""
        if isinstance(source, TableRequest):
            if any(each is not None for each in (event_time, max_delay, max_ahead)):
                raise JobBuildError("A table's changes have no event time. Leave out event_time=.")
            return table_stream(self, source)
        stream = source_stream(self, source, event_time, max_delay, idle_timeout, max_ahead)
        return applied_by_key(stream, source.events_of) if source.events_of else stream

    def from_frame(
        self,
        data: Any,
        schema: Mapping[str, Any] | None = None,
        rejects: Sink | None = None,
        **timing: Any,
    ) -> Stream:
        """A stream of a frame, or of rows. `timing` is as for `from_source`."""
        try:
            with checks.polars_refusals():
                frame = to_frame(data, schema)
        except DataError as error:
            raise JobBuildError(str(error)) from None
        if not checks.check_schema(frame.schema):
            raise JobBuildError("from_frame got no columns. For an empty stream, pass schema=.")
        return self.from_source(FrameSource(frame, rejects), **timing)

    def execute(self, name: str | None = None, fresh: bool = False) -> JobResult:
        """Run the sinks added since the last call, and wait for the end. Raises JobFailed.

        A job that did not finish resumes when it is run again under the same name, which is that
        of the script by default. With `fresh` it starts from the beginning.
        """
        # Imported late: building a job needs none of gRPC.
        from tailrace.execution import run_job

        result = run_job(self._job_name(name), self.sinks, self.config, fresh)
        self.sinks = []
        return result

    def execute_async(self, name: str | None = None, fresh: bool = False) -> JobHandle:
        """Like `execute`, but returns once the job runs, or has to wait for slots."""
        from tailrace.execution import start_job

        handle = start_job(self._job_name(name), self.sinks, self.config, fresh)
        self.sinks = []
        return handle

    def collect(self, stream: Stream) -> pl.DataFrame:
        """The same as `stream.collect()`."""
        from tailrace.execution import collect_rows

        return collect_rows(stream, self.config)

    def _job_name(self, name: str | None) -> str:
        if not self.sinks:
            raise JobBuildError("The job has no output. End a stream in sink_to(...) or print().")
        script = Path(sys.argv[0]).stem.strip("-").replace("ipykernel_launcher", "notebook")
        return name or script or "job"

    def _set(self, settings: Mapping[str, Any]) -> StreamExecutionEnvironment:
        given = {key: value for key, value in settings.items() if value is not None}
        self._in_code = self._in_code.merged(Config(given))
        return self

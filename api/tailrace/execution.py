"""Hand a built job to a cluster, embedded or remote."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import polars as pl

from tailrace.client.launch import LaunchOptions, current_options
from tailrace.client.session import Session
from tailrace.graph import Node
from tailrace.stream import Stream
from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import ClusterError, JobBuildError
from tailrace_core.storage import Storage, absolute_url, join_url
from tailrace_operators.expressions import net_changes

if TYPE_CHECKING:
    from tailrace.client.handle import JobHandle
    from tailrace.client.result import JobResult
    from tailrace_proto.job_pb2 import JobGraph


def run_job(name: str, sinks: Sequence[Node], config: Config, fresh: bool) -> JobResult:
    launch = _launch_options(name, sinks, config, fresh)
    with Session(config, launch.address) as session:
        # Imported only now, while an embedded cluster is already starting.
        from tailrace.compile import make_graph

        return session.run(lambda: make_graph(name, sinks, config), launch)


def start_job(name: str, sinks: Sequence[Node], config: Config, fresh: bool) -> JobHandle:
    launch = _launch_options(name, sinks, config, fresh)
    with ExitStack() as until_started:
        session = until_started.enter_context(Session(config, launch.address))
        from tailrace.client.handle import JobHandle
        from tailrace.compile import make_graph

        attendant = session.attendant(lambda: make_graph(name, sinks, config), launch, False)
        attendant.start(detached=not launch.check_only)
        handle = JobHandle(session, attendant)
        until_started.pop_all()
        return handle


def _launch_options(name: str, sinks: Sequence[Node], config: Config, fresh: bool) -> LaunchOptions:
    launch = current_options()
    if launch.instead_of_running:
        from tailrace.compile import make_graph

        launch.instead_of_running(make_graph(name, sinks, config))
        raise SystemExit(0)
    return replace(launch, fresh=launch.fresh or fresh)


def collect_rows(stream: Stream, config: Config) -> pl.DataFrame:
    """The rows pass through files beside the checkpoints, so they too arrive exactly once."""
    if not stream.shape.bounded:
        raise JobBuildError(
            "This stream never ends, so collect() would not. Use print() or a sink."
        )
    rows = stream.labelled() if stream.shape.updating else stream
    name, launch = f"collect-{uuid.uuid4().hex[:12]}", current_options()
    storage = Storage(config)
    with Session(config, launch.address) as session:
        from tailrace.compile import make_graph
        from tailrace_connectors.files.sink import FileSink

        @cache
        def folder() -> str:
            parent = config[options.CHECKPOINTS_DIR] or session.checkpoints_url
            return join_url(absolute_url(parent), f"{name}-rows")

        def graph() -> JobGraph:
            return make_graph(name, [rows.sink_node(FileSink(folder(), format="arrow"))], config)

        try:
            session.run(graph, launch, transient=True)
            if not storage.exists(folder()):
                raise ClusterError(
                    f"The cluster wrote the rows to {folder()}, which this machine does not see. "
                    "Set state.checkpoints.dir to a place that both can reach."
                )
            files = [file for file in storage.list(folder()) if file.name[0] not in "._"]
            frames = [pl.read_ipc(storage.read(url)) for url in sorted(f.url for f in files)]
        finally:
            if folder.cache_info().currsize:
                storage.delete_tree(folder())
    frame = pl.concat(frames or [rows.schema.to_frame()], rechunk=True)
    return net_changes(frame) if stream.shape.updating else frame

"""A place to run jobs: a cluster at an address, or an embedded one that ends with the block.

Invariant: the template process is started before anything heavy is imported or built here,
since its loading is the longest part of a short job.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from tailrace.client import launch
from tailrace_core.config import Config
from tailrace_core.errors import ConfigError
from tailrace_taskmanager.template import Template

if TYPE_CHECKING:
    from tailrace.client.attend import Attendant
    from tailrace.client.connection import Connection
    from tailrace.client.result import JobResult
    from tailrace_proto.job_pb2 import JobGraph

_early_templates: list[Template] = []


@contextmanager
def head_start() -> Iterator[None]:
    """Let a template load while the job's script does. The first embedded session takes it."""
    with closing(Template()) as template:
        _early_templates.append(template)
        try:
            yield
        finally:
            _early_templates.clear()


class Session:
    def __init__(self, config: Config, address: str | None = None) -> None:
        self._config = launch.with_absolute_folders(config)
        self._address = address
        self.embedded = not (address or config.highly_available)
        self._stack = ExitStack()
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        if self.embedded:
            self._template = _early_templates.pop() if _early_templates else Template()
            self._stack.callback(self._template.close)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def checkpoints_url(self) -> str:
        """Where a job that names no directory keeps its checkpoints."""
        return self._connect(transient=False).cluster().checkpoints_url

    def run(
        self,
        make_graph: Callable[[], JobGraph],
        options: launch.LaunchOptions,
        transient: bool = False,
    ) -> JobResult:
        """Run a job to its end, unless detached. Raises JobFailed if it does not get there.

        A transient job, such as a `collect`, is a step of the script: flags do not apply to it.
        """
        if transient:
            options = launch.LaunchOptions()
        attendant = self.attendant(make_graph, options, transient)
        return attendant.attend(detached=options.detached and not options.check_only)

    def page_url(self, job_id: str, signs_in: bool) -> str:
        return self._connect(transient=False).page_url(job_id, signs_in)

    def attendant(
        self, make_graph: Callable[[], JobGraph], options: launch.LaunchOptions, transient: bool
    ) -> Attendant:
        """One that has yet to submit the job."""
        from tailrace.client.attend import Attendant
        from tailrace_proto.client_pb2 import SubmitRequest

        if options.detached and self.embedded:
            raise ConfigError("A detached job needs a cluster: name one with -m HOST:PORT.")
        launch.name_ignored_keys(self._config)
        connection = self._connect(transient)
        graph = make_graph()
        graph.config.update(launch.with_absolute_folders(Config(graph.config)).to_wire())
        request = SubmitRequest(
            graph=graph,
            fresh=options.fresh,
            restore_from=options.restore_from or "",
            drop_unclaimed_state=options.drop_unclaimed_state,
            allow_replay=options.allow_replay,
            check_only=options.check_only,
            transient=transient,
            script=sys.argv[0] if sys.argv[0].endswith(".py") else "",
        )
        launch.count_submission()
        return Attendant(connection, request, embedded=self.embedded)

    def _connect(self, transient: bool) -> Connection:
        from tailrace.client.connection import Connection
        from tailrace_core.home import cluster_token

        if self._connection is None:
            if not self.embedded:
                connect = partial(Connection, self._address, cluster_token(), self._config)
            else:
                from tailrace.client.embedded import embedded_cluster

                cluster = embedded_cluster(self._config, self._template, transient)
                contact = self._stack.enter_context(cluster)
                connect = partial(Connection, contact.address, contact.token)
            self.another_connection: Callable[[], Connection] = connect
            self._connection = self._stack.enter_context(connect())
        return self._connection

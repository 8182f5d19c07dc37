"""The source that users build. It loads the driver and the kernels only when they are needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from tailrace_connectors.arguments import parse_timeout_s
from tailrace_connectors.cdc.source import LOG_PHASE, ChangeSource, TableRequest
from tailrace_connectors.mysql.dsn import Dsn
from tailrace_connectors.mysql.tables import KeyRange, LogPosition, MySQLTable
from tailrace_core.config import Config
from tailrace_core.secret import Secret
from tailrace_core.units import Duration
from tailrace_operators.sink import Sink
from tailrace_operators.source import Split, SplitReader

if TYPE_CHECKING:
    from tailrace_connectors.mysql.connection import Session
    from tailrace_connectors.mysql.pages import Pages


class MySQLCDC(ChangeSource[MySQLTable]):
    """Tables of a MySQL or MariaDB server: their rows, and then every change to them.

    A server that is silent for `timeout` counts as lost, and the job connects again.
    `ignore_cascades` accepts foreign keys whose changes the server would not log.
    `rejects` takes rows with a value that its type cannot hold; without it they stop the job.
    """

    dialect = "mysql"

    def __init__(
        self,
        dsn: str | Secret,
        timeout: Duration = "1min",
        ignore_cascades: bool = False,
        rejects: Sink | None = None,
    ) -> None:
        super().__init__(rejects)
        self.dsn = Dsn(dsn)
        self.timeout_s = parse_timeout_s(timeout)
        self.ignore_cascades = ignore_cascades
        self._pages: Pages | None = None

    def location(self) -> str:
        return self.dsn.location

    def connect(self) -> Session:
        from tailrace_connectors.mysql.connection import Session

        return Session(self.dsn, self.timeout_s)

    def describe(self, request: TableRequest) -> MySQLTable:
        from tailrace_connectors.mysql import catalog
        from tailrace_connectors.mysql.gtids import Gtids

        with self.connect() as session:
            catalog.check_server(session, {catalog.split_name(request.name, self.dsn.database)[0]})
            if not self.tables:
                catalog.check_log(session, Gtids.logged(session))
            return catalog.describe_table(session, request, self.ignore_cascades)

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        from tailrace_connectors.mysql.attempt import plan_attempt

        with self.connect() as session:
            return plan_attempt(self, session, known, parallelism)

    def begin_phase(self, phase: int) -> None:
        if phase >= LOG_PHASE:
            self.close()

    def open(self, split: Split, config: Config) -> SplitReader:
        from tailrace_connectors.mysql.copy_reader import CopyReader
        from tailrace_connectors.mysql.log_reader import LogReader
        from tailrace_connectors.mysql.pages import Pages

        if split.phase == LOG_PHASE:
            return LogReader(self, msgspec.convert(split.position, LogPosition))
        keys = msgspec.convert(split.position, KeyRange)
        self._pages = self._pages or Pages(self.connect)
        return CopyReader(self._pages, self.tables[keys.table], keys, split)

    def close(self) -> None:
        if self._pages is not None:
            self._pages.close()

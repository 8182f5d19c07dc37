"""The source that users build. It loads the driver and the kernels only when they are needed."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace_connectors.arguments import parse_timeout_s
from tailrace_connectors.cdc.source import LOG_PHASE, ChangeSource, TableRequest
from tailrace_connectors.postgres.dsn import Dsn
from tailrace_connectors.postgres.tables import KeyRange, LogPosition, PostgresTable
from tailrace_core.config import Config
from tailrace_core.errors import JobBuildError
from tailrace_core.secret import Secret
from tailrace_core.units import Duration
from tailrace_operators.sink import Sink
from tailrace_operators.source import Split, SplitReader

if TYPE_CHECKING:
    from tailrace_connectors.postgres.connection import Session


class PostgresCDC(ChangeSource[PostgresTable]):
    """Tables of a PostgreSQL database: their rows, and then every change to them.

    `slot` names the replication slot and the publication; by default the job's name gives it.
    A server that is silent for `timeout` counts as lost, and the job connects again.
    `rejects` takes rows with a value that its type cannot hold; without it they stop the job.
    """

    dialect = "postgresql"

    def __init__(
        self,
        dsn: str | Secret,
        slot: str | None = None,
        timeout: Duration = "1min",
        rejects: Sink | None = None,
    ) -> None:
        super().__init__(rejects)
        if slot is not None and not re.fullmatch("[a-z0-9_]{1,63}", str(slot)):
            raise JobBuildError(f"slot must be 1 to 63 of a-z, 0-9 and _, not {slot!r}.")
        self.dsn = Dsn(dsn)
        self.slot = slot
        self.exclusive = slot is not None
        self.timeout_s = parse_timeout_s(timeout)
        self._snapshot_holder: Session | None = None

    def location(self) -> str:
        return self.dsn.location + (f" slot {self.slot}" if self.slot else "")

    def connect(self, **parameters: Any) -> Session:
        from tailrace_connectors.postgres.connection import Session

        return Session(self.dsn, self.timeout_s, **parameters)

    def connect_to_slot(self, slot: str) -> Session:
        """A replication connection, which later attempts and other runs can recognise."""
        from tailrace_connectors.postgres.slot import application_name

        name = application_name(slot, self.context.run.run_id)
        return self.connect(replication="database", application_name=name)

    def describe(self, request: TableRequest) -> PostgresTable:
        from tailrace_connectors.postgres.catalog import check_server, describe_table

        with self.connect() as session:
            check_server(session)
            return describe_table(session, request)

    def vet(self) -> None:
        from tailrace_connectors.postgres.attempt import vet_first_start

        vet_first_start(self)

    def splits(self, known: Sequence[Split], parallelism: int, config: Config) -> Sequence[Split]:
        from tailrace_connectors.postgres.attempt import plan_attempt

        splits, self._snapshot_holder = plan_attempt(self, known, parallelism)
        return splits

    def begin_phase(self, phase: int) -> None:
        # An open snapshot keeps the server from vacuuming.
        if phase >= LOG_PHASE and self._snapshot_holder is not None:
            self._snapshot_holder.close()
            self.context.counters.gauges = {}

    def open(self, split: Split, config: Config) -> SplitReader:
        from tailrace_connectors.postgres.copy_reader import CopyReader
        from tailrace_connectors.postgres.log_reader import LogReader

        if split.phase == LOG_PHASE:
            return LogReader(self, msgspec.convert(split.position, LogPosition))
        return CopyReader(self, msgspec.convert(split.position, KeyRange))

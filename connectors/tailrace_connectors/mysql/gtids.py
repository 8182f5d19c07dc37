"""Sets of transactions, in MySQL's and in MariaDB's notation, and how to ask for the rest.

A transaction is its origin, as the two words that `events` reads from the log, and its number.
"""

import re
import secrets
import struct
from abc import ABC, abstractmethod
from uuid import UUID

from tailrace_connectors.mysql.connection import Session
from tailrace_connectors.mysql.tables import COPY_AGAIN
from tailrace_core.errors import DataError, TailraceError

Origin = tuple[int, int]

_BINLOG_DUMP, _BINLOG_DUMP_GTID = 0x12, 0x1E
_THROUGH_GTID = 4
_HEARTBEAT_NS = 200_000_000
_WORDS = struct.Struct("<qq")
_MARIADB_PART = re.compile(r"\d{1,10}-\d{1,10}-\d{1,20}", re.ASCII)
_MYSQL_PART = re.compile(
    r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}(:(\d{1,19}(-\d{1,19})?|[a-z_]\w*))+", re.ASCII
)


class Gtids(ABC):
    """`str` gives the server's own notation, which checkpoints store."""

    @staticmethod
    def parse(session: Session, text: str) -> Gtids:
        parts = [part.strip() for part in text.split(",") if part.strip()]
        if not all(map((_MARIADB_PART if session.is_mariadb else _MYSQL_PART).fullmatch, parts)):
            raise DataError(f"{text[:200]!r} is not a set of this server's GTIDs. {COPY_AGAIN}")
        return _MariaDBGtids(parts) if session.is_mariadb else _MySQLGtids(parts)

    @staticmethod
    def logged(session: Session) -> Gtids:
        name = "gtid_binlog_pos" if session.is_mariadb else "gtid_executed"
        return Gtids.parse(session, session.value(f"SELECT @@global.{name}"))

    @staticmethod
    def visible(session: Session) -> Gtids:
        """Transactions that every later query sees."""
        if not session.is_mariadb:
            return Gtids.logged(session)
        # MariaDB counts a transaction as logged a moment before queries see it.
        session.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        status = dict(session.rows("SHOW STATUS LIKE 'binlog_snapshot_%'"))
        session.rows("COMMIT")
        place = status["Binlog_snapshot_file"], int(status["Binlog_snapshot_position"])
        return Gtids.parse(session, session.value("SELECT BINLOG_GTID_POS(%s, %s)", *place))

    def request_rest(self, session: Session) -> None:
        """Have the server send every other transaction, now and as they commit."""
        session.rows(
            f"SET @master_binlog_checksum = 'NONE', @master_heartbeat_period = {_HEARTBEAT_NS}, "
            f"@source_binlog_checksum = 'NONE', @source_heartbeat_period = {_HEARTBEAT_NS}"
        )
        # The server hangs up on a reader when another comes with its id.
        self._request(session, server_id=2**31 + secrets.randbelow(2**31))

    @abstractmethod
    def add(self, origin: Origin, first: int, last: int) -> None: ...

    @abstractmethod
    def has(self, origin: Origin, number: int) -> bool: ...

    @abstractmethod
    def is_within(self, other: Gtids) -> bool: ...

    @abstractmethod
    def _request(self, session: Session, server_id: int) -> None: ...


class _MySQLGtids(Gtids):
    """For each server, ranges of numbers."""

    def __init__(self, parts: list[str]) -> None:
        self._ranges: dict[Origin, list[tuple[int, int]]] = {}
        for part in parts:
            server, *ranges = part.split(":")
            for each in ranges:
                if not each[0].isdigit():
                    raise TailraceError(
                        f"The server has transactions with the GTID tag {each!r}. Tagged GTIDs "
                        "are not supported: capture from a server that has none."
                    )
                first, _, last = each.partition("-")
                self.add(_WORDS.unpack(UUID(server).bytes), int(first), int(last or first))

    def __str__(self) -> str:
        return ",".join(
            str(UUID(bytes=_WORDS.pack(*origin))) + "".join(f":{a}-{b}" for a, b in ranges)
            for origin, ranges in self._ranges.items()
        )

    def add(self, origin: Origin, first: int, last: int) -> None:
        apart = []
        for start, end in self._ranges.get(origin, ()):
            if end + 1 < first or last + 1 < start:
                apart.append((start, end))
            else:
                first, last = min(first, start), max(last, end)
        self._ranges[origin] = sorted([*apart, (first, last)])

    def has(self, origin: Origin, number: int) -> bool:
        return any(first <= number <= last for first, last in self._ranges.get(origin, ()))

    def is_within(self, other: Gtids) -> bool:
        return isinstance(other, _MySQLGtids) and all(
            any(start <= first and last <= end for start, end in other._ranges.get(origin, ()))
            for origin, ranges in self._ranges.items()
            for first, last in ranges
        )

    def _request(self, session: Session, server_id: int) -> None:
        known = struct.pack("<Q", len(self._ranges))
        for origin, ranges in self._ranges.items():
            known += struct.pack("<qqQ", *origin, len(ranges))
            known += b"".join(struct.pack("<QQ", first, last + 1) for first, last in ranges)
        head = struct.pack("<HIIQI", _THROUGH_GTID, server_id, 0, 4, len(known))
        session.send(_BINLOG_DUMP_GTID, head + known)


class _MariaDBGtids(Gtids):
    """For each domain, its last transaction. An origin is a domain and a server."""

    def __init__(self, parts: list[str]) -> None:
        triples = (map(int, part.split("-")) for part in parts)
        self._last = {domain: (server, number) for domain, server, number in triples}

    def __str__(self) -> str:
        return ",".join(f"{d}-{server}-{number}" for d, (server, number) in self._last.items())

    def add(self, origin: Origin, first: int, last: int) -> None:
        self._last[origin[0]] = origin[1], last

    def has(self, origin: Origin, number: int) -> bool:
        return number <= self._last.get(origin[0], (0, 0))[1]

    def is_within(self, other: Gtids) -> bool:
        return all(other.has((d, server), number) for d, (server, number) in self._last.items())

    def _request(self, session: Session, server_id: int) -> None:
        session.rows("SET @mariadb_slave_capability = 4, @slave_connect_state = %s", str(self))
        session.send(_BINLOG_DUMP, struct.pack("<IHI", 4, 0, server_id))

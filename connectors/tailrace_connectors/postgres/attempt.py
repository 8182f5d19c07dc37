"""Set the server up for one attempt of a job, and decide what is left to copy.

Invariant: all that an attempt's splits copy is read under one snapshot, and the log's horizon is
that snapshot's position. At a first start the log begins there too, so nothing is replayed.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec
import xxhash
from msgspec.structs import replace

from tailrace_connectors.cdc.source import COPY_PHASE, LOG_PHASE
from tailrace_connectors.postgres import catalog
from tailrace_connectors.postgres.connection import Session, identifier
from tailrace_connectors.postgres.partitions import current_parts
from tailrace_connectors.postgres.slot import Slot, export_snapshot
from tailrace_connectors.postgres.tables import Identity, KeyRange, LogPosition, Part, PostgresTable
from tailrace_core.errors import OutageError
from tailrace_operators.source import Split

if TYPE_CHECKING:
    from tailrace_connectors.postgres.source import PostgresCDC

_RANGE_BYTES = 64 << 20
_SMALLEST_RANGE_BYTES = 1 << 20
_MOST_RANGES = 1024
_SAMPLE_BYTES_PER_RANGE = 256 << 10


def vet_first_start(source: PostgresCDC) -> None:
    """Refuse now what `plan_attempt` would, before another source has replaced its slot."""
    with source.connect() as session:
        _claim(source, session, None, commit=False)


def plan_attempt(
    source: PostgresCDC, known: Sequence[Split], parallelism: int
) -> tuple[list[Split], Session | None]:
    """The splits, and the session that keeps their snapshot alive."""
    run, tables, identities = source.context.run, source.tables, _identities(source)
    stored = [msgspec.convert(s.position, LogPosition) for s in known if s.phase == LOG_PHASE]
    with source.connect() as session:
        log, parts = _claim(source, session, next(iter(stored), None), commit=not run.check_only)
        if run.check_only:
            return [], None

        copies = [
            (msgspec.convert(split.position, KeyRange), split.size)
            for split in known
            if split.phase == COPY_PHASE and not split.finished
        ]
        copies = [
            (keys, size) for keys, size in copies if keys.part in parts and keys.table in tables
        ]
        # The log's reader sees to partitions that have changed since the checkpoint.
        kept = {oid: part for oid, part in log.parts.items() if part.table in tables}
        new = {oid: part for oid, part in parts.items() if part.table not in log.identities}
        for oid, part in new.items():
            copies += cut_into_ranges(session, tables[part.table], oid, parallelism)
        log = replace(
            log,
            layouts=source.layouts(),
            identities=identities,
            parts=new | kept,
            copies=[keys for keys in log.copies if keys.table in tables],
            sweeps=[name for name in log.sweeps if name in tables],
        )
        if stored and not copies:
            return [Split("log", log, phase=LOG_PHASE)], None
        if not stored:
            Slot(session, log.slot).drop()

    with ExitStack() as on_failure:
        holder = on_failure.enter_context(source.connect_to_slot(log.slot))
        lsn, snapshot = export_snapshot(holder, None if stored else log.slot)
        # That may have waited long. A new partition's first rows may be in neither copy nor log.
        with source.connect() as session:
            if current_parts(session, identities).keys() - parts.keys():
                raise OutageError("A partition was added while the copy was being planned.")
        on_failure.pop_all()
    if not stored:
        run.notify(
            f"Created the replication slot {log.slot!r}. The server keeps its log for this job "
            f"until you run: tailrace postgres drop-slot DSN {log.slot}"
        )
    log = replace(log, lsn=log.lsn or lsn, horizon=lsn)
    splits = [
        Split(f"copy {number}", replace(keys, snapshot=snapshot, slot=log.slot), size)
        for number, (keys, size) in enumerate(copies)
    ]
    return [*splits, Split("log", log, phase=LOG_PHASE)], holder


def _claim(
    source: PostgresCDC, session: Session, stored: LogPosition | None, *, commit: bool
) -> tuple[LogPosition, dict[int, Part]]:
    """Check the tables and the slot, and publish the tables. Also gives their partitions."""
    run, tables = source.context.run, source.tables
    log = stored or LogPosition(_slot_name(source, session), 0, 0, {}, {}, {})
    slot = Slot(session, log.slot)
    # As the checkpoint has them first, since that names a change best.
    catalog.check_unchanged(session, {n: i for n, i in log.identities.items() if n in tables})
    source.check_layouts(log.layouts)
    catalog.check_unchanged(session, _identities(source))
    parts = current_parts(session, _identities(source))
    if stored:
        slot.check_reaches(log.lsn)
        slot.check_publishes([tables[name] for name in log.identities if name in tables])
    else:
        slot.check_owner(run.job_name)
    if not run.check_only:
        slot.wait_until_free(run.run_id)
    session.run("BEGIN")
    slot.publish(tables.values(), run.job_name, anew=not stored)
    session.run("COMMIT" if commit else "ROLLBACK")
    return log, parts


def _identities(source: PostgresCDC) -> dict[str, Identity]:
    return {name: table.identity for name, table in source.tables.items()}


def _slot_name(source: PostgresCDC, session: Session) -> str:
    """Slots are named across all of a server's databases."""
    job_name = source.context.run.job_name
    whole = "\0".join((job_name, source.context.step_id, session.connection.info.dbname))
    readable = re.sub("[^a-z0-9]+", "_", job_name.lower())[:40]
    return source.slot or f"tailrace_{readable}_{xxhash.xxh32_hexdigest(whole.encode())}"


def cut_into_ranges(
    session: Session, table: PostgresTable, part: int, parallelism: int
) -> list[tuple[KeyRange, int]]:
    """Ranges of keys, each with about its size. The server orders them, so any key type will do."""
    catalog.check_partition(session, table, part)
    size = max(session.value("SELECT pg_relation_size($1::oid)", part) or 0, 1)
    rounds = -(-size // (_RANGE_BYTES * parallelism))
    count = min(rounds * parallelism, size // _SMALLEST_RANGE_BYTES, _MOST_RANGES)
    bounds: list[list[str] | None] = []
    if count > 1:
        key = ", ".join(map(identifier, table.key))
        aliases = ", ".join(f"k{i}" for i in range(len(table.key)))
        query = f"""
            SELECT DISTINCT ON (tile) {aliases} FROM (
                SELECT {key}, ntile({count}) OVER (ORDER BY {key})
                FROM ONLY {catalog.part_name(session, part)} TABLESAMPLE SYSTEM ($1)
            ) sample ({aliases}, tile) WHERE tile > 1 ORDER BY tile, {aliases}"""
        percent = min(100 * count * _SAMPLE_BYTES_PER_RANGE / size, 100.0)
        bounds = [list(map(str, row)) for row in zip(*session.texts(query, percent), strict=True)]
    return [
        (KeyRange(table.name, part, after, upto), size // (len(bounds) + 1) + 1)
        for after, upto in zip([None, *bounds], [*bounds, None], strict=True)
    ]

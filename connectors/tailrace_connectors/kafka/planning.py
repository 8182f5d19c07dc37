"""Turn a source's topics, start and end into splits, and check restored ones against the brokers.

Invariant: a restored offset is read from exactly, or refused. `start` applies only to a topic that
the checkpoint does not know; a partition that was added since is read from its beginning.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import closing
from datetime import UTC, datetime

from msgspec.structs import replace

from tailrace_connectors.kafka.admin import Admin, Topic
from tailrace_connectors.kafka.group import Group
from tailrace_connectors.kafka.positions import Bound, Partition, Position, out_of_range, replaced
from tailrace_core.errors import JobBuildError, TailraceError
from tailrace_operators.source import Split


def require_topics(admin: Admin, names: Sequence[str]) -> list[Topic]:
    topics = admin.topics(names)
    for name in names:
        if name not in topics:
            hint = "".join(f" Did you mean {other}?" for other in admin.similar_topics(name))
            raise TailraceError(f"There is no topic {name}. Create it, or correct the name.{hint}")
    return list(topics.values())


def check_reachable(name: str, bound: Bound | None, partitions: Collection[Partition]) -> None:
    if isinstance(bound, int) and bound > time.time() * 1000:
        moment = datetime.fromtimestamp(bound // 1000, UTC)
        raise JobBuildError(
            f"{name}= is {moment}, which is still to come, so no offsets stand for it yet. A "
            f'datetime with no zone is UTC. Give a time that has passed, or {name}="latest"; or '
            "leave it out, and filter by the timestamp."
        )
    if isinstance(bound, dict) and (odd := sorted(bound.keys() ^ set(partitions))):
        problem = "does not exist" if odd[0] in bound else "is missing"
        raise JobBuildError(f"{name}= needs an offset for each partition, and {odd[0]} {problem}.")


def plan_splits(
    admin: Admin,
    topics: Sequence[Topic],
    known: Sequence[Split],
    start: Bound,
    end: Bound | None,
    group: str,
) -> list[Split]:
    restored = {Partition.of(split.id): Position.of(split.position) for split in known}
    ids = {topic.name: topic.id for topic in topics}
    for partition, position in restored.items():
        if ids.get(partition.topic, position.topic_id) != position.topic_id:
            raise replaced(partition.topic)

    partitions = [partition for topic in topics for partition in topic.partitions]
    firsts = admin.first_offsets(partitions)
    begun = {partition.topic for partition in restored}
    fresh = [partition for partition in partitions if partition.topic not in begun]
    starts = _offsets(admin, start, fresh, firsts, group) if fresh else {}
    ends = {} if end is None else _offsets(admin, end, partitions, firsts, group)
    ended = {p.topic for p, position in restored.items() if position.end is not None}
    highs = admin.high_offsets(partitions)

    splits = []
    for partition in partitions:
        offset = starts.get(partition, 0)
        position = restored.get(partition, Position(ids[partition.topic], offset, offset, 0))
        # "latest" keeps meaning what it did when the run began.
        if end != "latest" or partition.topic not in ended:
            position = replace(position, end=None if end is None else ends.get(partition, 0))
        if not position.finished and not firsts[partition] <= position.offset <= highs[partition]:
            raise out_of_range(partition, position.offset, firsts[partition], highs[partition])
        if position.landmark and position.landmark.offset < firsts[partition]:
            position = replace(position, landmark=None)
        splits.append(position.split(partition))
    return splits


def _offsets(
    admin: Admin,
    bound: Bound,
    partitions: Sequence[Partition],
    firsts: dict[Partition, int],
    group: str,
) -> dict[Partition, int]:
    if isinstance(bound, int):
        return admin.offsets_at(partitions, bound)
    if bound == "latest":
        return admin.end_offsets(partitions)
    if isinstance(bound, dict):
        found = bound
    elif bound == "committed":
        with closing(Group(admin.brokers, group)) as offsets:
            found = firsts | offsets.committed(partitions)
    else:
        found = firsts
    return {partition: found[partition] for partition in partitions if partition in found}

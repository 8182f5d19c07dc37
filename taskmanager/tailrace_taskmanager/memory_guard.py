"""End the largest slot before the slots together use up the machine's memory.

Invariant: one slot is ended at a time, and its job alone restarts. Left to the kernel, a leak in
a container takes the whole TaskManager with it.
"""

import asyncio
from collections.abc import Collection
from typing import NoReturn

import psutil

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.memory import memory_limit
from tailrace_core.units import format_size
from tailrace_proto.worker_pb2 import Heartbeat
from tailrace_taskmanager.supervised_slot import SupervisedSlot

_DEFAULT_SHARE = 0.9
_SHORTEST_REST_S, _LONGEST_REST_S = 0.2, 1.0
_FASTEST_GROWTH_BYTES_S = 4 << 30
_CORES = psutil.cpu_count() or 0


def vitals(slots: Collection[SupervisedSlot], limit: int) -> Heartbeat:
    return Heartbeat(memory_used_bytes=_used(slots), memory_limit_bytes=limit, cores=_CORES)


def slots_memory_limit(config: Config) -> int:
    return config[options.SLOTS_MEMORY_LIMIT] or int(memory_limit() * _DEFAULT_SHARE)


async def guard_memory(slots: Collection[SupervisedSlot], config: Config) -> NoReturn:
    """`slots` is a live view."""
    limit = slots_memory_limit(config)
    while True:
        rest_s = min((limit - _used(slots)) / _FASTEST_GROWTH_BYTES_S, _LONGEST_REST_S)
        await asyncio.sleep(max(rest_s, _SHORTEST_REST_S))
        running = [slot for slot in slots if slot.pid]
        for slot in running:
            slot.resident_bytes = _size(slot.pid, exact=False)
        if _used(running) <= limit:
            continue
        sizes = {slot: await asyncio.to_thread(_size, slot.pid, exact=True) for slot in running}
        if sum(sizes.values()) > limit:
            largest = max(sizes, key=lambda slot: sizes[slot])
            largest.kill(
                f"was ended for its memory: it held {format_size(sizes[largest])}, the most of "
                f"any, when the TaskManager's slots passed {format_size(limit)} "
                f"({options.SLOTS_MEMORY_LIMIT.key}). Look for a function that keeps what it "
                "sees, or keep large state in the rocksdb backend."
            )
            await asyncio.wait([largest.ended])


def _used(slots: Collection[SupervisedSlot]) -> int:
    return sum(slot.resident_bytes for slot in slots if slot.pid)


def _size(pid: int, exact: bool) -> int:
    """Resident bytes. The exact figure leaves out pages shared with the template, and is slow."""
    try:
        process = psutil.Process(pid)
        return int(process.memory_full_info().uss if exact else process.memory_info().rss)
    except psutil.Error:
        return 0

"""The names of the files that a FileSink writes.

Invariant: a name alone tells whether a sink wrote the file, in which run, and whether it is
committed. One run's final names sort in commit order.
"""

import re
import zlib
from dataclasses import dataclass

from tailrace_operators.sink import SinkContext

_WRITER = r"(?P<step>\w+)-s\d+-a(?P<attempt>\d+)-\d+"
_FINAL = re.compile(
    rf"part-(?P<run>[0-9a-f]+)-c(?P<checkpoint>\d{{10,}})-{_WRITER}(?:-p(?P<held>\d+))?\.[a-z]+"
)
_STAGED = re.compile(rf"\.part-(?P<run>[0-9a-f]+)-{_WRITER}\.\d+\.staged")


@dataclass(frozen=True)
class Written:
    url: str
    run_id: str
    step: str
    attempt: int
    checkpoint_id: int | None
    """None while it is only staged."""
    held_pieces: int = 0
    """Of a file that a restore published before it was due: how many pieces it had by then."""


def step_label(step_id: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9]+", "_", step_id)[:24]
    return readable if readable == step_id else f"{readable}_{zlib.crc32(step_id.encode()):08x}"


def _writer(context: SinkContext, number: int) -> str:
    return f"{step_label(context.step_id)}-s{context.subtask:05}-a{context.attempt}-{number:06}"


def staged_stem(context: SinkContext, number: int) -> str:
    """What the names of one file's pieces start with."""
    return f".part-{context.run_id}-{_writer(context, number)}"


def piece_url(stem_url: str, index: int) -> str:
    return f"{stem_url}.{index}.staged"


def final_name(
    context: SinkContext, number: int, checkpoint_id: int, held_pieces: int, ending: str
) -> str:
    held = f"-p{held_pieces:06}" if held_pieces else ""
    return f"part-{context.run_id}-c{checkpoint_id:010}-{_writer(context, number)}{held}.{ending}"


def identity(url: str) -> str:
    """What the final names that different checkpoints give one file have in common."""
    return re.sub(r"-c\d{10,}(?=-)|-p\d+(?=\.)", "", url.rpartition("/")[2])


def parse_name(url: str) -> Written | None:
    """None for a file that no sink wrote."""
    name = url.rpartition("/")[2]
    final = _FINAL.fullmatch(name)
    if (match := final or _STAGED.fullmatch(name)) is None:
        return None
    checkpoint_id = int(final["checkpoint"]) if final else None
    held = int(final["held"] or 0) if final else 0
    return Written(url, match["run"], match["step"], int(match["attempt"]), checkpoint_id, held)

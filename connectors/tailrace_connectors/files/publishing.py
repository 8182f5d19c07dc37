"""Turn the staged pieces of one file into the file.

A restore publishes the pieces that its checkpoint held back. A later checkpoint of that run, which
may be restored after all, has those and more.

Invariant: each piece is published once, whichever of these checkpoints are restored.
"""

import secrets

from tailrace_connectors.files import sink_names
from tailrace_connectors.files.formats import format_of
from tailrace_connectors.files.rolling import join
from tailrace_core import options
from tailrace_core.errors import RestoreError
from tailrace_core.storage import Storage, join_url, parent_url
from tailrace_operators.sink import SinkContext

_ALL = 2**62


def publish(storage: Storage, pieces: list[str], final: str, context: SinkContext) -> None:
    out = 0 if _is_own(pieces[0], context) else _pieces_out(storage, final, context)
    if out:
        storage.delete(pieces[:out])
    if not (pieces := pieces[out:]):
        return
    try:
        if len(pieces) == 1:
            storage.rename(pieces[0], final)
            return
        if not storage.exists(final):
            _join(storage, pieces, final, context)
        storage.delete(pieces)
    except FileNotFoundError:
        if not storage.exists(final):
            raise RestoreError(
                f"Output of a completed checkpoint is gone: neither {final} nor its staged "
                f"form {pieces[0]} exists. Put the file back, or start again with --fresh."
            ) from None


def _join(storage: Storage, pieces: list[str], final: str, context: SinkContext) -> None:
    # Its own number, as a slot that is thought dead may be joining the same pieces.
    name = sink_names.staged_stem(context, secrets.randbits(63))
    draft = sink_names.piece_url(join_url(parent_url(pieces[0]), name), 0)
    format = format_of(final)
    assert format is not None
    join(storage, pieces, draft, format, context.config[options.TMP_DIR])
    storage.rename(draft, final)


def _is_own(piece: str, context: SinkContext) -> bool:
    written = sink_names.parse_name(piece)
    assert written is not None
    return (written.run_id, written.attempt) == (context.run_id, context.attempt)


def _pieces_out(storage: Storage, final: str, context: SinkContext) -> int:
    """How many of the file's pieces are published already, under this name or another."""
    wanted, folder = sink_names.parse_name(final), parent_url(final)
    assert wanted is not None and wanted.checkpoint_id is not None
    # The files of one checkpoint share a listing.
    if (listing := f"{folder} {wanted.run_id} {wanted.checkpoint_id}") not in context.shared:
        counts = context.shared[listing] = dict[str, int]()
        for file in storage.list(folder):
            written = sink_names.parse_name(file.url)
            if written is None or written.run_id != wanted.run_id:
                continue
            is_as_new = (written.checkpoint_id or 0) >= wanted.checkpoint_id
            if count := _ALL if is_as_new else written.held_pieces:
                name = sink_names.identity(file.url)
                counts[name] = max(count, counts.get(name, 0))
    return int(context.shared[listing].get(sink_names.identity(final), 0))

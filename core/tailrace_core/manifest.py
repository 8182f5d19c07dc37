"""Write and read the manifest of a checkpoint or savepoint.

The file is one line of text, `tailrace-manifest <format version> <XXH3-128 of the rest>`, and then
a serialised `Manifest`. Invariant: a manifest that is read is, byte for byte, one that was written.
"""

import re
from collections.abc import Iterator

import xxhash

from tailrace_core.errors import RestoreError
from tailrace_core.storage import Storage, absolute_url, join_url, parent_url
from tailrace_proto.checkpoint_pb2 import Manifest, StoredFile

FORMAT_VERSION = 1
MANIFEST_NAME = "_metadata"

_HEADER = re.compile(rb"tailrace-manifest (\d{1,9}) ([0-9a-f]{32})\n")
_USE_ANOTHER = "Start from another checkpoint or savepoint, or with --fresh to do without state."


def write_manifest(storage: Storage, folder_url: str, manifest: Manifest) -> None:
    """Store `manifest` durably in the folder, and stamp it with the format version."""
    manifest.format_version = FORMAT_VERSION
    body = manifest.SerializeToString(deterministic=True)
    header = f"tailrace-manifest {FORMAT_VERSION} {xxhash.xxh3_128_hexdigest(body)}\n"
    storage.write(join_url(folder_url, MANIFEST_NAME), header.encode() + body)


def read_manifest(storage: Storage, url: str) -> tuple[Manifest, str]:
    """The manifest in a folder (`url` may also name the file), and where its stored files are."""
    folder_url = manifest_folder(url)
    file_url = join_url(folder_url, MANIFEST_NAME)
    try:
        content = storage.read(file_url)
    except FileNotFoundError, NotADirectoryError:
        raise RestoreError(
            f"There is no checkpoint or savepoint at {folder_url}: it has no {MANIFEST_NAME} file. "
            "Give the path that `tailrace savepoint`, `stop` or `checkpoints` printed."
        ) from None
    header = _HEADER.match(content)
    if header is None:
        raise RestoreError(f"{file_url} is damaged, or was not written by Tailrace. {_USE_ANOTHER}")
    if int(header[1]) > FORMAT_VERSION:
        raise RestoreError(
            f"{file_url} has format version {int(header[1])}, and this Tailrace reads up to "
            f"version {FORMAT_VERSION}. Upgrade Tailrace."
        )
    body = content[header.end() :]
    if xxhash.xxh3_128_hexdigest(body) != header[2].decode():
        raise RestoreError(f"{file_url} is damaged: it does not match its checksum. {_USE_ANOTHER}")
    manifest = Manifest.FromString(body)
    data_url = folder_url
    for name in manifest.data_folder.split("/"):
        data_url = parent_url(data_url) if name == ".." else join_url(data_url, name)
    return manifest, data_url


def manifest_folder(url: str) -> str:
    """One spelling of the folder that a user named by itself or by its manifest."""
    url = absolute_url(url).rstrip("/")
    return parent_url(url) if url.endswith(f"/{MANIFEST_NAME}") else url


def stored_files(manifest: Manifest) -> Iterator[StoredFile]:
    """Every file that the manifest needs from its data folder; one may come more than once."""
    for snapshot in manifest.snapshots:
        for file in snapshot.keyed.files:
            if not file.HasField("content"):
                yield file

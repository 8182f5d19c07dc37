"""A file's text as UTF-8, buffered in whole lines.

Invariant: `data[at:end]` ends with a line break and spare bytes follow it. Offsets count
decoded bytes. The buffer is reused, as fresh memory costs more than reading into it does.
"""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from tailrace_connectors.files.formats import MAX_RECORD_BYTES, UnfinishedError, codec_of
from tailrace_core.errors import DataError

PADDING = 64
"""Scanners load whole vectors, which may reach past the last line break."""
ENCODING_CURE = 'Give the source its encoding, such as encoding="cp1252" or encoding="utf-16".'

_SKIP_BYTES = 1 << 20


def is_seekable(url: str, encoding: str) -> bool:
    return codec_of(url) is None and encoding == "utf-8"


class Lines:
    def __init__(
        self,
        file: BinaryIO,
        url: str,
        size: int,
        encoding: str,
        lone_cr: bool,
        growing: bool = False,
    ) -> None:
        """Bytes of a seekable file past `size` are not read. `lone_cr`: whether CR ends a line."""
        self.url = url
        self.growing = growing and codec_of(url) is None
        """Whether the last line counts only once it is ended. Compressed data marks its own end."""
        self.data = bytearray(PADDING)
        self.at = self.end = 0
        self.exhausted = False
        """Whether the buffer holds all that is left."""
        self._encoding = encoding
        self._lone_cr = lone_cr
        self._seekable = is_seekable(url, encoding)
        self._limit = size if self._seekable else None
        self._base = self._filled = 0
        self._stream: Any = file
        file.seek(0)
        if not self._seekable:
            import pyarrow as pa

            self._stream = pa.input_stream(pa.PythonFile(file, "r"), compression=codec_of(url))
            self._stream = pa.transcoding_input_stream(self._stream, encoding, "utf-8")

    @property
    def offset(self) -> int:
        return self._base + self.at

    def is_at_end(self) -> bool:
        return self.exhausted and self.at >= self._filled

    def start(self, wanted: int) -> None:
        """Fill the buffer with the start of the text, and pass a byte order mark."""
        self.fill(wanted)
        if self.data.startswith(codecs.BOM_UTF8, 0, self.end):
            self.at = len(codecs.BOM_UTF8)
        elif self.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(f'{self.url} is UTF-16 text. Give the source encoding="utf-16".')

    def move(self, offset: int, limit: int | None = None) -> None:
        """Go on from `offset`, up to `limit`. Only a seekable file can go back, or have a limit."""
        if limit is not None and limit != self._limit:
            self._limit = limit
        elif self._base <= offset <= self._base + self.end:
            self.at = offset - self._base
            return
        if self._seekable:
            self._stream.seek(offset)
            kept = bytearray()
        else:
            kept = self.data[offset - self._base : self._filled]
            passed = self._base + self._filled
            with self._explained():
                while passed < offset:
                    if not (skipped := self._stream.read(min(offset - passed, _SKIP_BYTES))):
                        raise self._cut_short()
                    passed += len(skipped)
        self.data = kept + bytes(PADDING)
        self._base, self._filled, self.at, self.end = offset, len(kept), 0, 0
        self.exhausted = False

    def fill(self, wanted: int) -> None:
        """Read `wanted` bytes more, and on until a line ends or the file does."""
        had = self.end - self.at
        while not self.exhausted:
            self._read(wanted)
            if self.end > had:
                return
            self.refuse_line_of(self._filled - had, self._base + had)
            wanted = max(wanted, self._filled)

    def refuse_line_of(self, length: int, offset: int) -> None:
        if length > MAX_RECORD_BYTES:
            raise DataError(
                f"{self.url}: the record at byte {offset:,} is longer than the limit of "
                f"{MAX_RECORD_BYTES >> 20} MiB. Check the format, and that each record ends a line."
            )

    def _read(self, wanted: int) -> None:
        kept = self._filled - self.at
        if self._limit is not None:
            wanted = max(0, min(wanted, self._limit - self._base - self._filled))
        needed = kept + wanted + PADDING
        data = self.data if len(self.data) >= needed else bytearray(needed + needed // 8)
        view = memoryview(data)
        view[:kept] = memoryview(self.data)[self.at : self._filled]
        filled = kept
        with self._explained():
            while filled < kept + wanted and (
                count := self._stream.readinto(view[filled : kept + wanted])
            ):
                filled += count
        self.data, self._base, self._filled, self.at = data, self.offset, filled, 0
        if self._limit is None:
            self.exhausted = filled < kept + wanted
        elif filled < kept + wanted:
            raise self._cut_short()
        else:
            self.exhausted = self._base + filled >= self._limit
        self.end = data.rfind(b"\n", 0, filled) + 1
        if self.exhausted and self.end < filled and (not self.growing or self._ends_in_object()):
            data[filled] = ord("\n")
            self.end = filled + 1
        elif self._lone_cr:
            # A CR that comes last may be the first half of CRLF, unless lines end in CR alone.
            is_sure = self.exhausted and data.count(b"\r", self.end, filled) > 1
            stop = filled if is_sure else max(filled - 1, 0)
            self.end = max(self.end, data.rfind(b"\r", self.end, stop) + 1)
            data[filled] = 0

    def _ends_in_object(self) -> bool:
        """No JSON object is the start of another, so it needs no line break to be complete."""
        try:
            last = None if self._lone_cr else json.loads(self.data[self.end : self._filled])
        except ValueError, RecursionError:
            return False
        return isinstance(last, dict)

    def _cut_short(self) -> DataError:
        return DataError(
            f"{self.url} shrank while it was being read. Put it back, or start again with --fresh."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            is_cut = isinstance(error, UnicodeDecodeError) and error.end == len(error.object)
            raise (UnfinishedError if is_cut else DataError)(
                f"{self.url} is not {self._encoding} text: {error}. {ENCODING_CURE}"
            ) from None
        except OSError as error:
            if codec_of(self.url) is None or error.errno:
                raise
            raise UnfinishedError(
                f"{self.url} is damaged, cut short or not {codec_of(self.url)} data: {error}. "
                "Replace the file, or name it for what it is."
            ) from None

"""Read JSON and CSV messages with the scanners of files, by laying them out as lines.

Invariant: a message gives one row or one fault, whatever it holds, and never affects another.
"""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from tailrace_connectors.files.header import Header
from tailrace_connectors.files.layout import Column, TextOptions
from tailrace_connectors.files.lines import PADDING
from tailrace_connectors.files.text.cells import CR, LF
from tailrace_connectors.files.text.scanner import CsvScanner, JsonScanner, Scanned
from tailrace_connectors.kafka.decoded import Decoded, value_bounds
from tailrace_state.jit import Array, kernel, plain

_EMPTY = "the message is empty. Send a null value for a tombstone."
_NOT_ONE_ROW = (
    "this is not one row of CSV. Send one row in each message, and close every quote; a quote "
    'within a quoted field is written "".'
)


@kernel
def _lay_out(data: Array, bounds: Array, line_feed: int, out: Array) -> None:
    """Copy each value and end it with LF. An LF within one becomes `line_feed`."""
    at = 0
    for index in range(len(bounds) - 1):
        value = data[bounds[index] : bounds[index + 1]]
        line = out[at : at + len(value) + 1]
        for i in range(len(value)):
            line[i] = np.uint8(line_feed) if value[i] == LF else value[i]
        line[len(value)] = LF
        at += len(line)


class _Lines:
    def __init__(self, scan: Callable[[bytearray, int, int, int, bool], Scanned], line_feed: int):
        self._scan = scan
        self._line_feed = line_feed
        self._data = bytearray(PADDING)

    def decode(self, values: pa.LargeBinaryArray) -> Decoded:
        count, bounds = len(values), value_bounds(values)
        starts = bounds - bounds[0] + np.arange(count + 1)
        end = int(starts[-1])
        if len(self._data) < end + PADDING:
            self._data = bytearray(2 * end + PADDING)
        text = np.frombuffer(values.buffers()[2] or b"", np.uint8)
        _lay_out(plain(text), plain(bounds), self._line_feed, np.frombuffer(self._data, np.uint8))
        self._data[end : end + PADDING] = bytes(PADDING)

        pieces = [self._scan(self._data, 0, end, count, True)]
        while pieces[-1].end < end:
            pieces.append(self._scan(self._data, pieces[-1].end, end, count, True))
        rows = pl.concat([piece.rows for piece in pieces]) if pieces[1:] else pieces[0].rows
        found = np.concatenate([piece.places[:, 0] for piece in pieces])
        faults = {
            int(np.searchsorted(starts, piece.places[row, 0])): reason
            for piece in pieces
            for row, reason in piece.faults.items()
        }
        if np.array_equal(found, starts[:-1]):
            return Decoded(rows, np.arange(count), faults)
        # A blank message gives no row, and the line break that ends a message may give one more.
        kept = np.flatnonzero(np.isin(found, starts))
        owners = np.searchsorted(starts, found[kept])
        blank = np.setdiff1d(np.arange(count), owners).tolist()
        return Decoded(rows[kept], owners, faults | dict.fromkeys(blank, _EMPTY))


class JsonDecoder(_Lines):
    def __init__(self, columns: Sequence[Column], inferred: bool, options: TextOptions) -> None:
        # To JSON a CR is what an LF is: space between values, and not allowed within a string.
        super().__init__(JsonScanner(columns, inferred, options).scan, CR)


class CsvDecoder(_Lines):
    def __init__(self, columns: Sequence[Column], options: TextOptions) -> None:
        separator = options.separator or ","
        header = Header([column.name for column in columns], separator, False, False, 0, 0)
        super().__init__(CsvScanner(columns, header, options).scan, LF)
        between = rf"\x{ord(separator):02x}"
        after_quote = "" if separator == " " else " *"
        cell = rf'(?:"(?:[^"]|"")*"{after_quote}|[^"{between}\r\n][^{between}\r\n]*|)'
        self._one_row = rf"\A{cell}(?:{between}{cell})*\r?\n?\z"

    def decode(self, values: pa.LargeBinaryArray) -> Decoded:
        # Slow to import, and no other format needs it.
        from pyarrow.compute import match_substring_regex

        # An open quote would otherwise take in the messages after it.
        whole = match_substring_regex(values, self._one_row).to_numpy(zero_copy_only=False)
        if whole.all():
            return super().decode(values)
        broken = dict.fromkeys(np.flatnonzero(~whole).tolist(), _NOT_ONE_ROW)
        return super().decode(values.filter(whole)).among(np.flatnonzero(whole)).with_faults(broken)

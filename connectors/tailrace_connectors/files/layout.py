"""What a source's files look like: the user's options, and what was settled at build time."""

import re
from dataclasses import dataclass
from typing import Any

import polars as pl

from tailrace_connectors.files.formats import Format
from tailrace_core.errors import JobBuildError

USUAL_NULLS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
"""Null in a column of numbers, dates or booleans. In a column of text they are text."""


@dataclass(frozen=True)
class Column:
    name: str
    dtype: pl.DataType
    inferred: bool
    """A guessed type takes only values that it keeps as they are written."""
    decimal_comma: bool = False
    members: tuple[Column, ...] = ()
    """A struct's fields, or a list's one element."""

    def __post_init__(self) -> None:
        # Arrow's names are C strings, which would end there.
        if re.search("[\0\ud800-\udfff]", self.name):
            raise JobBuildError(
                f"{self.name!r} cannot name a column, as it holds a zero character or half of a "
                "surrogate pair. Rename it, or give schema= without it."
            )


def declared_column(name: str, dtype: Any) -> Column:
    concrete = pl.Schema({name: dtype}, check_dtypes=False)[name]
    members: tuple[Column, ...] = ()
    if isinstance(concrete, pl.Struct):
        members = tuple(declared_column(field.name, field.dtype) for field in concrete.fields)
    elif isinstance(concrete, pl.List):
        members = (declared_column("", concrete.inner),)
    return Column(name, concrete, inferred=False, members=members)


@dataclass(frozen=True)
class TextOptions:
    """As the user gave them. None leaves the choice to what the file shows."""

    separator: str | None = None
    encoding: str = "utf-8"
    null_values: tuple[str, ...] | None = None
    header: bool | None = None
    skip_rows: int | None = None
    decimal_comma: bool | None = None
    date_format: str | None = None
    keep_empty_rows: bool = False
    rejecting: bool = False
    """Whether unreadable rows are set aside, so that a few need not decide a column's type."""


@dataclass(frozen=True)
class Watch:
    interval_ms: int
    complete_after_ms: int | None
    forget_ms: int


@dataclass(frozen=True)
class Layout:
    format: Format
    columns: tuple[Column, ...]
    """Those that are stored in the files."""
    partitions: tuple[Column, ...]
    """Those that folder names give."""
    schema: pl.Schema
    inferred: bool
    """If so, a column that the schema lacks is an error, as nobody chose to leave it out."""
    options: TextOptions
    separator: str
    watched: bool

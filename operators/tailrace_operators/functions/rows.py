"""Frames as Python rows for a user's function, and what it returns as frames again."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailrace_core.errors import DataError
from tailrace_operators.python_values import named_fields, to_series

_RESERVED = ("__", "_asdict", "_attributes", "_column")


class Row(msgspec.Struct, gc=False):
    """`row.amount`, `row["unit price"]`, `dict(row)` and `{**row}` all work."""

    _attributes: ClassVar[dict[str, str]]

    def __getitem__(self, column: str) -> Any:
        return getattr(self, self._attributes[column])

    def __contains__(self, column: str) -> bool:
        return column in self._attributes

    def __iter__(self) -> Iterator[str]:
        return iter(self._attributes)

    def keys(self) -> Iterator[str]:
        return iter(self._attributes)

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self._attributes else default

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._attributes, msgspec.structs.astuple(self), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return make_row, (tuple(self._attributes), msgspec.structs.astuple(self))


@cache
def _row_class(columns: tuple[str, ...]) -> Callable[..., Row]:
    attributes = {
        column: column
        if column.isidentifier() and not column.startswith(_RESERVED)
        else f"_column{index}"
        for index, column in enumerate(columns)
    }
    row_class: Any = msgspec.defstruct("Row", list(attributes.values()), bases=(Row,), gc=False)
    row_class._attributes = attributes
    return row_class  # type: ignore[no-any-return]


def make_row(columns: tuple[str, ...], values: Sequence[Any]) -> Row:
    """Stored state that holds a row names this function, so it is part of the stored format."""
    return _row_class(columns)(*values)


def to_rows(frame: pl.DataFrame) -> Iterator[Row]:
    columns = (column.to_list() for column in frame)
    return map(_row_class(tuple(frame.columns)), *columns, strict=True)


class Results:
    """Gathers what a function returns. Each result is copied at once, as it may change later."""

    def __init__(self, schema: pl.Schema) -> None:
        self._schema = schema
        self._columns = schema.names()
        self._width = len(schema)
        self._pick = itemgetter(*self._columns)
        self._nested = any(dtype.is_nested() for dtype in schema.dtypes())
        self._values: list[Any] = []
        self.origins: list[int] = []

    def add(self, result: Any, origin: int) -> None:
        if type(result) is not dict:
            result = self._as_dict(result)
        try:
            if len(result) != self._width:
                raise KeyError
            values = self._pick(result)
        except KeyError:
            raise DataError(
                f"The function gave a row with the columns {list(result)}, but its schema has "
                f"{self._columns}. Make the two agree, with None for a missing value."
            ) from None
        self._values.append(copy.deepcopy(values) if self._nested else values)
        self.origins.append(origin)

    def take(self) -> tuple[pl.DataFrame, NDArray[np.int64]]:
        """The rows so far, and the origin of each."""
        rows, origins = self._values, np.array(self.origins, np.int64)
        self._values = []
        self.origins.clear()
        columns = {}
        for index, (name, dtype) in enumerate(self._schema.items()):
            values = rows if self._width == 1 else list(map(itemgetter(index), rows))
            columns[name] = to_series(name, values, dtype, "The function")
        return pl.DataFrame(columns), origins

    def _as_dict(self, result: Any) -> dict[str, Any]:
        if (fields := named_fields(result)) is not None:
            return fields
        if isinstance(result, tuple) and len(result) == self._width:
            return dict(zip(self._columns, result, strict=True))
        if self._width == 1 and not isinstance(result, tuple):
            return {self._columns[0]: result}
        raise DataError(
            f"The function gave {result!r:.200} for a row. Give a dict with the columns "
            f"{self._columns}; to leave a row out, use flat_map."
        )


def several(results: Any) -> Any:
    """What a function that may give many rows returned, as an iterable of rows."""
    if results is None or results is False:
        return ()
    if type(results) is list:
        return results
    one_row = isinstance(results, dict | str | bytes) or named_fields(results) is not None
    return (results,) if one_row or not isinstance(results, Iterable) else results

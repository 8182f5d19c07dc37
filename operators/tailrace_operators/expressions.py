"""The stateless steps that Polars evaluates."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tailrace_core.errors import DataError, UserCodeError
from tailrace_operators.batch import CHANGE_LABELS, Batch
from tailrace_operators.operator import OUTPUT_ROWS, Operator, Output

CHANGE_COLUMN = "_op"
_ROW = "\0row"


def polars_reason(error: BaseException) -> str:
    """Polars' message without the query plan that it appends."""
    return str(error).split("\n\nResolved plan")[0].strip()


def _computed(compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
    try:
        return compute()
    except pl.exceptions.PolarsError as error:
        raise DataError(f"An expression failed on a row: {polars_reason(error)}") from None
    except Exception as error:
        raise UserCodeError("A function inside an expression raised") from error


def evaluate(frame: pl.DataFrame, expressions: Iterable[pl.Expr]) -> pl.DataFrame:
    """One result row for each row of `frame`, even where every expression is a constant."""
    # `select` would hand them to Polars' one other thread, and wait.
    result = _computed(lambda: frame.select_seq(expressions))
    if result.height == frame.height:
        return result
    return result[np.zeros(frame.height, np.uint32)]


def pick(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """These columns. `frame[names]` would read a name such as "*" as a pattern."""
    return pl.DataFrame({name: frame.get_column(name) for name in names})


def json_lines(frame: pl.DataFrame) -> str:
    """For people to read: Binary, which JSON lacks, is shown in hexadecimal."""
    shown = [_as_hex(pl.nth(i), dtype) for i, dtype in enumerate(frame.dtypes)]
    return frame.select(shown).write_ndjson()


def _as_hex(value: pl.Expr, dtype: object) -> pl.Expr:
    if isinstance(dtype, pl.List | pl.Array):
        items = value.arr.to_list() if isinstance(dtype, pl.Array) else value
        return items.list.eval(_as_hex(pl.element(), dtype.inner))
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = [_as_hex(value.struct[i], field.dtype) for i, field in enumerate(dtype.fields)]
        return value.struct.with_fields(fields)
    return value.bin.encode("hex") if dtype == pl.Binary else value


@dataclass
class Filter(Operator):
    predicate: pl.Expr

    def process(self, batch: Batch, port: int) -> Output:
        keep = evaluate(batch.frame, [self.predicate]).to_series().fill_null(False)
        return (batch.filter(keep.to_numpy()),)


@dataclass
class Select(Operator):
    expressions: Sequence[pl.Expr]

    def process(self, batch: Batch, port: int) -> Output:
        return (batch.with_frame(evaluate(batch.frame, self.expressions)),)


@dataclass
class Reshape(Operator):
    """Applies a frame method that keeps the rows as they are, such as `with_columns`."""

    method: Callable[[pl.DataFrame], pl.DataFrame]

    def process(self, batch: Batch, port: int) -> Output:
        return (batch.with_frame(_computed(lambda: self.method(batch.frame))),)


@dataclass
class Explode(Operator):
    method: Callable[[pl.DataFrame], pl.DataFrame]

    def process(self, batch: Batch, port: int) -> Output:
        exploded = _computed(lambda: self.method(batch.frame.with_row_index(_ROW)))
        origins = exploded.drop_in_place(_ROW).to_numpy()
        return batch.derive(exploded, origins).pieces(OUTPUT_ROWS)


@dataclass
class Union(Operator):
    columns: Sequence[str]
    timed: bool
    updating: bool

    def process(self, batch: Batch, port: int) -> Output:
        changes = batch.kinds() if self.updating else batch.changes
        # Where no later step wants times, only some of the inputs may have kept them.
        times = batch.times if self.timed and self.context.times_wanted else None
        return (Batch(pick(batch.frame, self.columns), times, changes),)


def change_column(taken: Container[str]) -> str:
    """`_op`, with more underscores if the rows have a column of that name."""
    name = CHANGE_COLUMN
    while name in taken:
        name = "_" + name
    return name


def label_changes(batch: Batch) -> pl.DataFrame:
    """The rows with a last column that says what each does: +I, -U, +U or -D."""
    name = change_column(batch.frame.columns)
    labels = pl.DataFrame({name: [CHANGE_LABELS[change] for change in sorted(CHANGE_LABELS)]})
    kinds = batch.kinds()
    # No change has the number zero.
    return batch.frame.hstack(labels[(kinds + 2 - (kinds > 0)).astype(np.uint32)])


def net_changes(changelog: pl.DataFrame) -> pl.DataFrame:
    """The table that labelled changes add up to, in whatever order they came."""
    *names, label = changelog.columns
    weight = pl.when(pl.col(label).str.starts_with("+")).then(1).otherwise(-1)
    # Numbered, as group_by reads some names as patterns.
    numbers = [str(number) for number in range(len(names))]
    numbered = changelog.rename(dict(zip(names, numbers, strict=True)))
    counted = numbered.group_by(numbers, maintain_order=True).agg(weight.sum().alias(_ROW))
    copies = counted.drop_in_place(_ROW).to_numpy()
    counted.columns = names
    if (copies < 0).any():
        raise DataError(
            f"This row was taken back more often than it was added: "
            f"{counted.row(int(copies.argmin()), named=True)}. A function on an updating stream "
            "must give the same result each time it sees the same row."
        )
    return counted[np.repeat(np.arange(counted.height), copies)]


class Changelog(Operator):
    def process(self, batch: Batch, port: int) -> Output:
        return (Batch(label_changes(batch), batch.times),)

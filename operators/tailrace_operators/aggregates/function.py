"""What a user writes to ask for an aggregate, or to define one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import polars as pl

Value = str | pl.Expr


@dataclass(frozen=True, eq=False)
class Aggregate:
    """An argument of `agg`, not yet checked against a stream."""

    function: str | AggregateFunction
    values: tuple[Value, ...]
    where: Value | None = None


class AggregateFunction(ABC):
    """An aggregate of your own, used as `agg(name=Mine().of("column"))`.

    Used as `agg(name=Mine())`, it is given whole rows.

    An accumulator is any picklable value. Each method that takes one may change it in place, and
    must return it or its replacement.
    """

    result_type: Any
    """The Polars type of what `get_result` returns."""

    @abstractmethod
    def create_accumulator(self) -> Any:
        """The state of a group with no rows: anything that pickles."""

    @abstractmethod
    def add(self, value: Any, accumulator: Any) -> Any:
        """Return the accumulator with one more value in it."""

    @abstractmethod
    def get_result(self, accumulator: Any) -> Any:
        """The group's value, of `result_type`."""

    def merge(self, a: Any, b: Any) -> Any:
        """The accumulator of the rows of both. Sliding and session windows need it."""
        raise NotImplementedError

    def retract(self, value: Any, accumulator: Any) -> Any:
        """Undo an earlier `add` of this value. An updating stream needs it."""
        raise NotImplementedError

    def of(self, *values: Value, where: Value | None = None) -> Aggregate:
        """Aggregate one column's values, skipping nulls, tuples of several, or with none, rows."""
        return Aggregate(self, values, where)

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(AggregateFunction, method)

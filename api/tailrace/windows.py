"""The kinds of window, and the steps that compute a result for each key and window."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace import checks
from tailrace.aggregate_plan import key_signature, make_plan, require_method
from tailrace.graph import Shape
from tailrace.ranking import SortKeys, top_n_spec
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.aggregates.function import Aggregate, AggregateFunction
from tailrace_operators.aggregates.spec import Plan, key_columns
from tailrace_operators.deferred import Deferred
from tailrace_operators.plan import Routing
from tailrace_operators.ranking.top_n_spec import TopN
from tailrace_operators.windows.spec import (
    BOUNDS,
    Apply,
    Panes,
    SessionPanes,
    SlidingPanes,
    TumblingPanes,
)

if TYPE_CHECKING:
    from tailrace.stream import Stream

_LONGEST_MS = 100 * 366 * 86_400_000
_MOST_WINDOWS_A_ROW = 100_000


@dataclass(frozen=True)
class Window(ABC):
    """Each holds the rows from its start up to, but not including, its end."""

    _: KW_ONLY
    processing_time: bool = False
    """Go by the wall clock when a row arrives, not by its event time."""

    def __post_init__(self) -> None:
        self.panes()

    @abstractmethod
    def panes(self) -> Panes: ...


@dataclass(frozen=True)
class Tumbling(Window):
    """Windows end to end, counted from the epoch, or from its midnight in `time_zone`."""

    size: Duration
    time_zone: str | None = None

    def panes(self) -> Panes:
        if self.time_zone is not None:
            try:
                pl.Series([0], dtype=pl.Datetime("us", "UTC")).dt.convert_time_zone(self.time_zone)
            except pl.exceptions.PolarsError, TypeError:
                raise JobBuildError(
                    f'There is no time zone {self.time_zone!r}. Give a name such as "Europe/Paris".'
                ) from None
        return TumblingPanes(_microseconds("size", self.size), self.time_zone)


@dataclass(frozen=True)
class Sliding(Window):
    """A window of `size` starts at every multiple of `slide`."""

    size: Duration
    slide: Duration

    def panes(self) -> Panes:
        size, slide = _microseconds("size", self.size), _microseconds("slide", self.slide)
        if size > slide * _MOST_WINDOWS_A_ROW:
            raise JobBuildError(
                f"Each row would be in {size // slide:,} sliding windows, and the limit is "
                f"{_MOST_WINDOWS_A_ROW:,}. Use a longer slide."
            )
        return SlidingPanes(size, slide)


@dataclass(frozen=True)
class Session(Window):
    """A key's rows that are less than `gap` apart. It ends `gap` after its last row."""

    gap: Duration

    def panes(self) -> Panes:
        return SessionPanes(_microseconds("gap", self.gap))


def _microseconds(what: str, duration: Duration) -> int:
    milliseconds = parse_duration_ms(duration)
    if not 0 < milliseconds <= _LONGEST_MS:
        raise JobBuildError(f"A window's {what} must be from 1 ms to 100 years, not {duration!r}.")
    return milliseconds * 1000


class WindowedStream:
    """Each result starts with the key, `window_start` and `window_end`."""

    def __init__(self, stream: Stream, key: Sequence[str], window: Window) -> None:
        if not isinstance(window, Window):
            raise JobBuildError(
                f'window takes tr.Tumbling, tr.Sliding or tr.Session, as in tr.Tumbling("1min"), '
                f"not {window!r}."
            )
        checks.require_append_only(stream, "A window")
        if stream.shape.time is None and not window.processing_time:
            raise JobBuildError(
                "A window needs event time, and this stream has none. Name the time column at the "
                'source, as in env.from_source(source, event_time="ts"), or use the wall clock, as '
                'in tr.Tumbling("1min", processing_time=True).'
            )
        self._stream = stream
        self._key_schema = pl.Schema({name: stream.schema[name] for name in key})
        self._window = window
        self._results: list[Stream] = []

    def agg(self, **aggregates: Aggregate | AggregateFunction) -> Stream:
        """One row for each key and window."""
        plan = make_plan(self._stream.shape, aggregates, reserved=[*self._key_schema, *BOUNDS])
        if not isinstance(self._window, Tumbling):
            for call in plan.calls:
                require_method(call.function, "merge", "in a sliding or session window")
        return self._step(plan, None, plan.schema(), plan.signature)

    def top_n(
        self,
        n: int,
        by: SortKeys,
        descending: bool | Sequence[bool] = True,
        ties: bool = False,
        rank: str | None = None,
    ) -> Stream:
        """The first `n` rows of each key and window."""
        schema = self._stream.schema
        spec = top_n_spec(schema, n, by, descending, ties, rank)
        return self._step(Plan(), spec, spec.output_schema(schema), spec.signature)

    def apply(
        self, fn: Callable[[pl.DataFrame], Any], schema: Mapping[str, Any] | None = None
    ) -> Stream:
        """Call `fn` with the rows of each key and window, in time order.

        It returns a frame, a dict, several dicts or None. With no `schema`, the columns stay.
        """
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise JobBuildError(f"apply takes a plain function of a frame, not {fn!r}.")
        columns = self._stream.schema if schema is None else checks.to_schema(schema)
        signature = f"rows of {checks.describe_columns(self._stream.schema)}"
        return self._step(Plan(), Apply(fn, columns), columns, signature)

    def late_rows(self) -> Stream:
        """The rows that came after their result had left."""
        if len(self._results) != 1:
            raise JobBuildError(
                "Late rows belong to one result. Call late_rows() on what agg, top_n or apply "
                "returned."
            )
        return self._results[0].late_rows()

    def _step(
        self,
        plan: Plan,
        rows_for: TopN | Apply | None,
        columns: Mapping[str, pl.DataType],
        signature: str,
    ) -> Stream:
        stream, key_schema, panes = self._stream, self._key_schema, self._window.panes()
        event_time = None if self._window.processing_time else stream.shape.time
        time_type = event_time or pl.Datetime("us", "UTC")
        clock = "Event" if event_time else "Processing"
        operator = Deferred(
            f"tailrace_operators.windows.operator:{clock}TimeWindows",
            panes=panes,
            plan=plan,
            rows_for=rows_for,
            key_schema=key_schema,
            input_schema=stream.schema,
            time_type=time_type,
        )
        combiner = Deferred(
            "tailrace_operators.windows.combiner:WindowCombiner",
            plan=plan,
            key=key_schema.names(),
            panes=panes if event_time else None,
            rows_for=rows_for,
            window_step=operator,
        )
        lifted = stream.derive("combine", combiner, stream.shape)
        labels = {**key_schema, **{name: key_schema.get(name, time_type) for name in BOUNDS}}
        schema = {name: dtype for name, dtype in labels.items() if name not in columns}
        result = stream.derive(
            "window",
            operator,
            Shape(pl.Schema({**schema, **columns}), stream.shape.bounded, event_time),
            inputs=[lifted.edge(Routing.BY_KEY, key_columns(len(key_schema)))],
            state_signature=(
                f"{signature} {key_signature(key_schema)} in {panes} of {clock.lower()} time"
            ),
            aside_shape=stream.shape,
        )
        self._results.append(result)
        return result

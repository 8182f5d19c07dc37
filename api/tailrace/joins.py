"""Build the joins. Each function is also the `Stream` method of its name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import polars as pl

from tailrace.checks import require_append_only, require_time
from tailrace.graph import Shape
from tailrace.join_inputs import Columns, JoinInputs, join_inputs
from tailrace.ranking import ttl_millis
from tailrace.windows import Sliding, Tumbling, Window
from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.deferred import Deferred
from tailrace_operators.joins.layout import How
from tailrace_operators.joins.reach import Interval, Reach, SharedSliding, SharedTumbling
from tailrace_operators.plan import Routing
from tailrace_operators.windows.spec import BOUNDS, SlidingPanes, TumblingPanes

if TYPE_CHECKING:
    from tailrace.stream import Stream

_ANY: tuple[How, ...] = ("inner", "left", "right", "full")
_LOOK_UP: tuple[How, ...] = ("inner", "left")
_LONGEST_INTERVAL_MS = 10_000 * 366 * 86_400_000


def join(
    self: Stream,
    other: Stream,
    on: Columns = None,
    how: str = "inner",
    *,
    ttl: Duration | None = None,
    left_on: Columns = None,
    right_on: Columns = None,
    suffix: str = "_right",
) -> Stream:
    """Join all rows of two streams, and update the result as either changes.

    Both sides are kept for good, or until `ttl` after each row was last written.
    """
    inputs = join_inputs("join", self, other, (on, left_on, right_on), how, _ANY, suffix)
    ttl_ms = ttl_millis(ttl)
    changing = self.shape.updating, other.shape.updating
    operator = Deferred(
        "tailrace_operators.joins.updating:UpdatingJoin",
        layout=inputs.layout,
        ttl_ms=ttl_ms,
        changing=changing,
    )
    stored = ", with a ttl" if ttl_ms else "" if all(changing) else f", updating {changing}"
    return self.derive(
        "join",
        operator,
        Shape(inputs.layout.schema, inputs.bounded, updating=True),
        inputs=inputs.edges_by_key(),
        state_signature=inputs.signature + stored,
    )


def interval_join(
    self: Stream,
    other: Stream,
    on: Columns = None,
    between: Sequence[Duration] | None = None,
    how: str = "inner",
    *,
    left_on: Columns = None,
    right_on: Columns = None,
    suffix: str = "_right",
) -> Stream:
    """Pair rows where the other's time minus ours lies `between` two durations, ends included."""
    inputs = join_inputs("interval_join", self, other, (on, left_on, right_on), how, _ANY, suffix)
    if not isinstance(between, list | tuple) or len(between) != 2:
        raise JobBuildError(
            "interval_join needs the least and the most by which the other row may follow ours, "
            f'as in between=("0s", "5min"), not {between!r}.'
        )
    lower, upper = (parse_duration_ms(end, signed=True) for end in between)
    if lower > upper:
        raise JobBuildError(f"No time lies between={between!r}. Put the smaller duration first.")
    if max(-lower, upper) > _LONGEST_INTERVAL_MS:
        raise JobBuildError(f"between={between!r} is over 10,000 years. Use join() for all time.")
    reach = Interval(lower * 1000, upper * 1000)
    detail = f"between {lower} and {upper} ms"
    return _time_join("interval_join", "ranged:RangedJoin", inputs, detail, reach=reach)


def window_join(
    self: Stream,
    other: Stream,
    on: Columns = None,
    window: Window | None = None,
    how: str = "inner",
    *,
    left_on: Columns = None,
    right_on: Columns = None,
    suffix: str = "_right",
) -> Stream:
    """Pair rows once for each window that holds both. Adds `window_start` and `window_end`."""
    inputs = join_inputs("window_join", self, other, (on, left_on, right_on), how, _ANY, suffix)
    if not isinstance(window, Tumbling | Sliding) or window.processing_time:
        raise JobBuildError(
            f"window_join takes a tr.Tumbling or tr.Sliding window in event time, not {window!r}."
        )
    if taken := [name for name in BOUNDS if name in inputs.layout.sources]:
        raise JobBuildError(
            f"window_join adds a column {taken[0]}, which exists. Rename that first."
        )
    panes, shown = window.panes(), self.shape.time or pl.Int64()
    reach: Reach
    if isinstance(panes, TumblingPanes):
        reach = SharedTumbling(shown, panes)
    elif isinstance(panes, SlidingPanes) and how == "inner":
        reach = SharedSliding(shown, panes)
    else:
        raise JobBuildError(f"A {how} window_join needs tr.Tumbling windows. Use those, or inner.")
    bounds = dict.fromkeys(BOUNDS, shown)
    return _time_join(
        "window_join", "ranged:RangedJoin", inputs, f"in {panes}", bounds, reach=reach
    )


def join_asof(
    self: Stream,
    other: Stream,
    on: Columns = None,
    how: str = "left",
    *,
    left_on: Columns = None,
    right_on: Columns = None,
    suffix: str = "_right",
) -> Stream:
    """Give each row the other stream's latest row of its key at or before its own time."""
    inputs = join_inputs("join_asof", self, other, (on, left_on, right_on), how, _LOOK_UP, suffix)
    return _time_join("join_asof", "asof:AsOfJoin", inputs, "as of")


def join_broadcast(
    self: Stream,
    small: Stream,
    on: Columns = None,
    how: str = "inner",
    *,
    left_on: Columns = None,
    right_on: Columns = None,
    suffix: str = "_right",
) -> Stream:
    """Join each row with the current rows of a small stream, which is loaded first."""
    keys = (on, left_on, right_on)
    inputs = join_inputs("join_broadcast", self, small, keys, how, _LOOK_UP, suffix)
    if self.shape.updating:
        raise JobBuildError(
            "join_broadcast cannot take back rows, and this stream updates its earlier rows. "
            "Use join(), which can."
        )
    timed = self.shape.time is not None
    return self.derive(
        "join_broadcast",
        Deferred(
            "tailrace_operators.joins.broadcast:BroadcastJoin", layout=inputs.layout, timed=timed
        ),
        replace(self.shape, schema=inputs.layout.schema, bounded=inputs.bounded),
        inputs=(inputs.left.edge(), inputs.right.edge(Routing.BROADCAST, holds_watermark=False)),
        state_signature=f"{inputs.signature}, with event time {timed}",
    )


def _time_join(
    kind: str,
    operator: str,
    inputs: JoinInputs,
    detail: str,
    added: dict[str, Any] | None = None,
    **arguments: Any,
) -> Stream:
    for side, stream in (("left", inputs.left), ("right", inputs.right)):
        require_append_only(stream, f"The {side} side of {kind}")
        require_time(stream, f"The {side} side of {kind}")
    shape = Shape(inputs.layout.schema, inputs.bounded, inputs.left.shape.time)
    return inputs.left.derive(
        kind,
        Deferred(f"tailrace_operators.joins.{operator}", layout=inputs.layout, **arguments),
        replace(shape, schema=pl.Schema({**shape.schema, **(added or {})})),
        inputs=inputs.edges_by_key(),
        state_signature=f"{inputs.signature}, {detail}",
        aside_shape=replace(shape, time=None),
    )

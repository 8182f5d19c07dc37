"""What a KeyedProcessFunction sees of its key, its state and time."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import polars as pl

from tailrace_core.errors import TailraceError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.event_time import EARLIEST_MS, LATEST_MS, epoch_ms
from tailrace_operators.functions.agenda import Agenda, timer_place
from tailrace_operators.functions.cells import VALUE, Cells, Cursor
from tailrace_operators.functions.list_state import ListState
from tailrace_operators.functions.map_state import MapState
from tailrace_operators.functions.rows import Row
from tailrace_operators.functions.value_state import ValueState
from tailrace_operators.operator import MAX_TIME, Context
from tailrace_state.keys import Keys
from tailrace_state.table import OBJECT, Table

Moment = int | float | datetime


class ProcessContext:
    """Times are epoch milliseconds. Timers also take a datetime."""

    def __init__(self, context: Context, key_schema: pl.Schema, timed: bool) -> None:
        self._context = context
        self._key_schema = key_schema
        self._timed = timed
        self._states: dict[str, Cells] = {}
        self._key_values: list[Any] | None = None
        self.cursor = Cursor()
        self.event_agenda = Agenda(context.state, "event timers", key_schema)
        self.processing_agenda = Agenda(context.state, "processing timers", key_schema)
        self.time: int | None = None
        """Of the row or timer at hand, in microseconds."""
        self.is_processing_timer = False
        """In `on_timer`: whether `set_processing_timer` set it."""
        self.broadcast: Sequence[Row] = ()
        """The current rows of the stream given as `broadcast=`."""

    @property
    def key(self) -> Any:
        """The key column's value; a tuple if there are several."""
        if self._key_values is None:
            frame = self.cursor.keys.decode(self._key_schema)
            self._key_values = frame.to_series().to_list() if frame.width == 1 else frame.rows()
        return self._key_values[self.cursor.key] if self._key_schema else ()

    @property
    def timestamp(self) -> int | None:
        """The event time of the row or timer. None if the stream has none."""
        return None if self.time is None else self.time // 1000

    @property
    def watermark(self) -> int:
        """No more rows at or before this time are expected."""
        return (self._context.watermark + 1) // 1000 - 1

    @property
    def processing_time(self) -> int:
        """The wall clock."""
        return self._context.run.now_ms()

    @property
    def input_ended(self) -> bool:
        """All timers now fire at once, so one that keeps setting the next must stop."""
        return self._context.watermark == MAX_TIME

    def value_state(
        self, name: str, default: Any = None, ttl: Duration | None = None
    ) -> ValueState:
        """One value for each key: `value()`, `update(v)` and `clear()`."""
        state = self._states.get(f"value {name}")
        if not isinstance(state, ValueState):
            table = self._table(f"value {name}", _ttl_ms(ttl))
            state = ValueState(table, self.cursor, default)
            self._declare(f"value {name}", state)
        return state

    def list_state(self, name: str, ttl: Duration | None = None) -> ListState:
        """A list for each key, which may be larger than memory."""
        return self._collection(ListState, f"list {name}", ttl)

    def map_state(self, name: str, ttl: Duration | None = None) -> MapState:
        """A dict for each key, which may be larger than memory."""
        return self._collection(MapState, f"map {name}", ttl)

    def set_timer(self, at: Moment) -> None:
        """Call `on_timer` when the watermark reaches `at`. A key has one timer for each time."""
        if not self._timed:
            raise TailraceError(
                "set_timer needs event time, and this stream has none. Give its source "
                "event_time=, or use set_processing_timer."
            )
        self.event_agenda.set(self._timer(at))

    def set_processing_timer(self, at: Moment) -> None:
        """Call `on_timer` when the wall clock reaches `at`, or else when the input ends."""
        self.processing_agenda.set(self._timer(at))

    def cancel_timer(self, at: Moment) -> None:
        """Cancel the key's timer of either kind at this time, if there is one."""
        timer = self._timer(at)
        self.event_agenda.edits[timer] = self.processing_agenda.edits[timer] = False

    def begin(self, keys: Keys) -> None:
        """Bring in the state of a batch's distinct keys."""
        self.cursor.keys, self.cursor.now_ms = keys, self._context.run.now_ms()
        self.cursor.key, self._key_values = 0, None
        for state in self._states.values():
            state.load()

    def end(self) -> None:
        for state in self._states.values():
            state.finish()
        self.event_agenda.apply_edits(self.cursor.keys)
        self.processing_agenda.apply_edits(self.cursor.keys)
        self.cursor.key = None

    def _timer(self, at: Moment) -> tuple[int, int]:
        at_ms = at if type(at) is int else epoch_ms(at)
        if self.cursor.key is None:
            raise TailraceError("A timer belongs to a key. Set it in process or on_timer.")
        if not EARLIEST_MS <= at_ms <= LATEST_MS:
            raise TailraceError(
                f"A timer at {at} is outside the years 1 to 9999. Give epoch milliseconds; note "
                "that ctx.watermark is below that range at first, and above it at the end."
            )
        return timer_place(at_ms), self.cursor.key

    def _collection[Collection: (ListState, MapState)](
        self, kind: type[Collection], name: str, ttl: Duration | None
    ) -> Collection:
        state = self._states.get(name)
        if not isinstance(state, kind):
            ttl_ms = _ttl_ms(ttl)
            tables = self._table(name, ttl_ms), self._table(f"pages of {name}", ttl_ms)
            state = kind(self._context.state, *tables, self.cursor, ttl_ms)
            self._declare(name, state)
        return state

    def _table(self, name: str, ttl_ms: int | None) -> Table:
        columns = {VALUE: OBJECT}
        return self._context.state.table(name, columns, key_schema=self._key_schema, ttl_ms=ttl_ms)

    def _declare(self, name: str, state: Cells) -> None:
        self._states[name] = state
        if self.cursor.key is not None:
            state.load()


def _ttl_ms(ttl: Duration | None) -> int | None:
    return None if ttl is None else parse_duration_ms(ttl)

"""The function that users write to keep state of their own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailrace_operators.functions.process_context import ProcessContext


class KeyedProcessFunction:
    """`process` and `on_timer` may yield rows. Only state from `ctx` survives a restart."""

    def open(self, ctx: ProcessContext) -> None:
        """Called once in each subtask: declare state here."""

    def process(self, row: Any, ctx: ProcessContext) -> Any:
        """Called for each row, with the state of the row's key."""
        raise NotImplementedError

    def on_timer(self, at: int, ctx: ProcessContext) -> Any:
        """A timer of `ctx.key`, set for `at` epoch milliseconds, is due."""

    def close(self) -> None:
        """Release what `open` took. A killed slot never gets here."""

"""Let the subtasks of a watched path agree that new files are not old ones under other names.

Invariant: a subtask is cleared only once every subtask, itself too, has checked its own files in
a listing that began after the request. A rename has then ended the job before any row repeats.
"""

from collections.abc import Callable, Mapping

import msgspec

from tailrace_operators.operator import Context


class Standing(msgspec.Struct, array_like=True, frozen=True):
    """All that one subtask has to say, so its newest note replaces the others."""

    subtask: int
    asked: int
    """How often it has asked."""
    answered: dict[int, int]
    """The last request of each subtask that it has checked for."""

    @staticmethod
    def of(note: bytes) -> Standing:
        return msgspec.msgpack.decode(note, type=Standing)


class Clearance:
    def __init__(self, context: Context, heard: Callable[[], Mapping[int, Standing]]) -> None:
        self._context = context
        self._heard = heard
        self._own = Standing(context.run.subtask, 0, {})

    def ask(self) -> None:
        self._tell(self._own.asked + 1, self._own.answered)

    def stir(self) -> None:
        """Any note makes the subtasks whose own files are quiet list them soon."""
        self._tell(self._own.asked, self._own.answered)

    def is_clear(self) -> bool:
        own, standings = self._own, self._standings()
        answers = sum(each.answered.get(own.subtask) == own.asked for each in standings.values())
        return answers == self._context.run.parallelism

    def is_asked(self) -> bool:
        return self.requests() != self._own.answered

    def answer(self, requests: dict[int, int]) -> None:
        """With the `requests` from before a check that found all well."""
        self._tell(self._own.asked, requests)

    def requests(self) -> dict[int, int]:
        return {subtask: each.asked for subtask, each in self._standings().items() if each.asked}

    def _standings(self) -> dict[int, Standing]:
        return {**self._heard(), self._own.subtask: self._own}

    def _tell(self, asked: int, answered: dict[int, int]) -> None:
        self._own = Standing(self._own.subtask, asked, answered)
        self._context.notes.append(msgspec.msgpack.encode(self._own))
        self._context.run.wake()

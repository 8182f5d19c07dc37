"""For each key, a counted multiset whose smallest members can be read without a scan.

A key's members lie in levels that grow sixteenfold, each an unordered multiset. A full level
passes its larger half down and a short one draws from the next, so a change costs a few moves for
each level, amortised, in whatever order changes come. Members compare as bytes.

Invariant: a level's fence is at or above all of its members, and below all deeper ones. A level
with no fence is the key's last.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace_operators.multiset import Members, Multiset
from tailrace_operators.operator import OUTPUT_ROWS
from tailrace_operators.ranking.comparing import at_most, sort_order
from tailrace_operators.runs import Ints, totals
from tailrace_state.blobs import Blobs
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import Keys, distinct
from tailrace_state.table import BYTES

TieOf = Callable[[Blobs], Blobs]
"""Gives the leading part of each member by which it ranks equal to others."""

_GROWTH = 16
_SMALLEST_SAMPLE = 256


@dataclass(frozen=True, slots=True)
class Ranked:
    """The members that are in the top, by owner and then smallest first."""

    rows: Ints
    ranks: Ints
    """From 1. Without ties, a member's further copies take the ranks that follow."""
    copies: Ints


def pick_first(held: Members, n: int, tie_of: TieOf | None = None) -> Ranked:
    """The first `n` copies of each owner's members, and with `tie_of` all that equal the last."""
    order = sort_order(held.owners, held.members)
    order = order[held.counts[order] > 0]
    owners, counts = held.owners[order], held.counts[order]
    ahead = np.cumsum(counts) - counts
    opens = np.ones(len(order), np.bool_)
    opens[1:] = owners[1:] != owners[:-1]
    owner_start = np.maximum.accumulate(ahead * opens)
    if tie_of is not None:
        ties = tie_of(held.members).to_series().gather(order)
        opens |= ties.ne_missing(ties.shift()).to_numpy()
        ahead = np.maximum.accumulate(ahead * opens)
    ranks = ahead - owner_start + 1
    top = np.flatnonzero(ranks <= n)
    ranks, counts = ranks[top], counts[top]
    return Ranked(order[top], ranks, counts if tie_of else np.minimum(counts, n + 1 - ranks))


def first_members(held: Members, n: int, tie_of: TieOf | None = None) -> tuple[Members, Ints]:
    """The members and copies that `pick_first` takes, and their ranks."""
    ranked = pick_first(held, n, tie_of)
    members = held.members.take(ranked.rows)
    return Members(held.owners[ranked.rows], members, ranked.copies), ranked.ranks


def nth_members(top: Members, keys: int, n: int) -> tuple[Ints, Blobs]:
    """Of sorted members: the owners that have `n` copies or more, and the last member of each."""
    full = np.flatnonzero(totals(top.owners, top.counts, keys) >= n)
    return full, top.members.take(np.searchsorted(top.owners, full, "right") - 1)


class OrderedMultiset:
    """Its generators yield None wherever state may be evicted. Run each to its end."""

    def __init__(self, state: KeyedState, name: str, n: int) -> None:
        """`n` is how many of a key's smallest members `first` gives."""
        self._n = n
        self._levels = Multiset(state, name)
        self._fences = state.table(f"{name}.fences", {"fence": BYTES})

    def update(self, keys: Keys, members: Blobs, deltas: NDArray[Any]) -> Iterator[None]:
        """Add `deltas` to the counts. Rows may repeat."""
        levels = np.zeros(len(keys), np.int64)
        deeper, depth = np.arange(len(keys)), 0
        while len(deeper):
            fenced, fences = self._fenced(_at(keys.take(deeper), depth))
            deeper = deeper[fenced][~at_most(members.take(deeper[fenced]), fences)]
            depth += 1
            levels[deeper] = depth
        self._levels.update(keys.extend(levels), members, deltas)
        for level in range(depth):
            grown = keys.take(levels == level)
            yield from self._spill(grown.take(distinct(grown)[1]), level)

    def first(
        self, keys: Keys, tie_of: TieOf | None = None
    ) -> Generator[None, None, tuple[Members, Ints]]:
        """What `first_members` would give for all members of these distinct keys."""
        fronts = _at(keys, 0)
        while True:
            front = Members.concat(self._levels.read(fronts))
            top, ranks = first_members(front, self._n, tie_of)
            full, lasts = nth_members(top, len(keys), self._n)
            if tie_of is not None:
                fenced, fences = self._fenced(fronts.take(full))
                full = np.delete(full, fenced[at_most(tie_of(fences), tie_of(lasts.take(fenced)))])
            short = np.delete(np.arange(len(keys)), full)
            short = short[self._fenced(fronts.take(short))[0]]
            if not len(short):
                return top, ranks
            # Doubling gets through a long tie, or many negative counts, in a few rounds.
            yield from self._draw(keys.take(short), 0, self._levels.sizes(fronts.take(short)))

    def clear(self, keys: Keys) -> Iterator[None]:
        """Forget these distinct keys."""
        level = 0
        while len(keys):
            yield from (None for _ in self._levels.drain(_at(keys, level)))
            rows = self._fences.find(_at(keys, level))
            self._fences.delete(rows[rows >= 0])
            keys, level = keys.take(np.flatnonzero(rows >= 0)), level + 1

    def _capacity(self, level: int) -> int:
        return int((2 * self._n + 16) * _GROWTH**level)

    def _fenced(self, level_keys: Keys) -> tuple[Ints, Blobs]:
        rows = self._fences.find(level_keys)
        fenced = np.flatnonzero(rows >= 0)
        return fenced, self._fences.get_bytes("fence", rows[fenced])

    def _spill(self, keys: Keys, level: int) -> Iterator[None]:
        """Pass down the larger members of the keys whose level is over its capacity."""
        capacity = self._capacity(level)
        while len(keys := keys.take(self._levels.sizes(_at(keys, level)) > capacity)):
            pivots = self._pivots(_at(keys, level), np.full(len(keys), capacity // 2))
            yield from self._move_fence(keys, level, pivots, down=True)
            yield from self._spill(keys, level + 1)

    def _draw(self, keys: Keys, level: int, wanted: Ints) -> Iterator[None]:
        """Bring more members into a fenced level, or drop its fence if none lie deeper."""
        below = _at(keys, level + 1)
        wanted = np.maximum(wanted, self._capacity(level) // 2)
        empty = np.flatnonzero(self._levels.sizes(below) == 0)
        if len(empty := empty[self._fenced(below.take(empty))[0]]):
            yield from self._draw(keys.take(empty), level + 1, wanted[empty])
        stocked = self._levels.sizes(below) > 0
        self._fences.delete(self._fences.find(_at(keys.take(~stocked), level)))
        if stocked.any():
            pivots = self._pivots(below.take(stocked), wanted[stocked])
            yield from self._move_fence(keys.take(stocked), level, pivots, down=False)

    def _pivots(self, level_keys: Keys, places: Ints) -> Blobs:
        """For levels that have members: one of each that is about that far from the smallest."""
        about = max(_SMALLEST_SAMPLE, OUTPUT_ROWS // len(level_keys))
        while True:
            sample = Members.concat(self._levels.read(level_keys, about))
            sampled = np.bincount(sample.owners, minlength=len(level_keys))
            if sampled.all():
                break
            about *= _GROWTH
        steps = np.clip(places * sampled // self._levels.sizes(level_keys), 1, sampled)
        order = sort_order(sample.owners, sample.members)
        return sample.members.take(order[np.cumsum(sampled) - sampled + steps - 1])

    def _move_fence(self, keys: Keys, level: int, fences: Blobs, down: bool) -> Iterator[None]:
        upper, lower = _at(keys, level), _at(keys, level + 1)
        source, target = (upper, lower) if down else (lower, upper)
        self._fences.set_bytes("fence", self._fences.upsert(upper)[0], fences)
        for moved in self._levels.drain(
            source, lambda held: at_most(held.members, fences.take(held.owners)) != down
        ):
            self._levels.update(target.take(moved.owners), moved.members, moved.counts)
            yield None


def _at(keys: Keys, level: int) -> Keys:
    return keys.extend(np.full(len(keys), level, np.int64))

"""For each key, a counted multiset of byte strings, kept in one plain table.

A key's members are spread by their hash over pages of about eight, each page one table entry, so a
change costs the same in a key of any size and a small key costs one entry. Counts may be negative,
because a retraction can overtake its insertion.

Invariant: no stored member has the count zero, and a key with no members has no entry. Page 0
exists while any other does, and holds the key's totals.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace_operators.multiset_pages import Entries, hash_members, page_of
from tailrace_operators.operator import OUTPUT_ROWS
from tailrace_operators.runs import Ints, run_pieces, runs, totals
from tailrace_state.blobs import Blobs
from tailrace_state.keyed_state import KeyedState
from tailrace_state.keys import Keys, distinct
from tailrace_state.table import BYTES

_FULL_PAGE = 8
_SPARSE_PAGE = 2
_PAGES_PER_PIECE = OUTPUT_ROWS // _FULL_PAGE
_MOST_PAGES_MERGED = OUTPUT_ROWS // _SPARSE_PAGE


@dataclass(frozen=True, slots=True)
class Members:
    """Some members of some keys. `owners` are positions in the keys asked for."""

    owners: Ints
    members: Blobs
    counts: Ints

    def __len__(self) -> int:
        return len(self.owners)

    def take(self, rows: Ints) -> Members:
        return Members(self.owners[rows], self.members.take(rows), self.counts[rows])

    def where(self, keep: NDArray[np.bool_]) -> Members:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    @staticmethod
    def concat(pieces: Iterable[Members]) -> Members:
        none = np.empty(0, np.int64)
        parts = list(pieces) or [Members(none, Blobs.from_list([]), none)]
        if len(parts) == 1:
            return parts[0]
        return Members(
            np.concatenate([part.owners for part in parts]),
            Blobs.concat([part.members for part in parts]),
            np.concatenate([part.counts for part in parts]),
        )


@dataclass(frozen=True, slots=True)
class Updated:
    """The members whose count changed. `rows` gives the first input row that named each."""

    rows: Ints
    before: Ints
    after: Ints

    def visible(self) -> Ints:
        """The change in each count, with counts below zero taken as zero."""
        change: Ints = np.maximum(self.after, 0) - np.maximum(self.before, 0)
        return change


def distinct_members(owners: Ints, members: Blobs) -> tuple[Ints, Ints]:
    """As `distinct` does for keys. Equal members of different owners are different."""
    return distinct(Keys.of(members.spans(), np.zeros(len(members), np.int32)).at(owners))


class Multiset:
    """Its iterators hold no table rows, so state may be evicted between their pieces."""

    def __init__(self, state: KeyedState, name: str) -> None:
        columns = {"page": BYTES, "size": np.int64, "live": np.int64, "extra_pages": np.int64}
        self._table = state.table(name, columns)

    def sizes(self, keys: Keys) -> Ints:
        """How many different members each key has."""
        return self._total("size", keys)

    def live(self, keys: Keys) -> Ints:
        """How many different members of each key have a count above zero."""
        return self._total("live", keys)

    def lookup(self, keys: Keys, members: Blobs) -> tuple[Ints, Ints]:
        """The count and the stamp of each member. Both are zero where it is absent."""
        hashes = hash_members(members)
        page_keys = keys.extend(page_of(hashes, self._total("extra_pages", keys) + 1))
        pages, firsts = distinct(page_keys)
        entries = self._load(page_keys.take(firsts))
        found = entries.locate(pages, hashes, members)
        return np.append(entries.counts, 0)[found], np.append(entries.stamps, 0)[found]

    def update(
        self, keys: Keys, members: Blobs, deltas: NDArray[Any], stamp: int | Ints = 0
    ) -> Updated:
        """Add `deltas` to the counts. A member takes the stamp of the first row that names it."""
        stamps = np.broadcast_to(stamp, len(keys))
        ids, rows = distinct_members(distinct(keys)[0], members)
        net = totals(ids, deltas, len(rows))
        rows, net = rows[net != 0], net[net != 0]
        if len(rows) < len(keys):
            keys, members = keys.take(rows), members.take(rows)
        if not len(rows):
            return Updated(rows, net, net)
        owners, firsts = distinct(keys)
        owner_keys = keys.take(firsts)
        heads = self._heads(owner_keys)
        hashes = hash_members(members)
        numbers = page_of(hashes, self._table.column("extra_pages")[heads][owners] + 1)
        pages, firsts = distinct(keys.at(numbers))
        page_rows, _ = self._table.upsert(keys.take(firsts).extend(numbers[firsts]))
        entries = Entries.unpack(self._table.get_bytes("page", page_rows))

        found = entries.locate(pages, hashes, members)
        before = np.append(entries.counts, 0)[found]
        after = before + net
        entries.counts[found[found >= 0]] = 0
        changed = Entries(pages, after, stamps[rows], hashes, members)
        self._store(page_rows, numbers[firsts], entries.followed_by(changed))
        self._count(heads, owners, before, after)
        self._resize(owner_keys, heads)
        return Updated(rows, before, after)

    def read(self, keys: Keys, about: int | None = None) -> Iterator[Members]:
        """Every member of these keys, in bounded pieces. Do not change the keys meanwhile.

        With `about`, a key gives a uniform sample of the order of that size, if it has more.
        """
        for owners, numbers in self._page_pieces(keys, about):
            entries = self._load(keys.take(owners).extend(numbers))
            if len(entries.pages):
                yield Members(owners[entries.pages], entries.members, entries.counts)

    def drain(
        self, keys: Keys, choose: Callable[[Members], NDArray[np.bool_]] | None = None
    ) -> Iterator[Members]:
        """Remove and yield the members that `choose` picks, or all. The keys are distinct."""
        for owners, numbers in self._page_pieces(keys, None):
            rows = self._table.find(keys.take(owners).extend(numbers))
            owners, numbers, rows = owners[rows >= 0], numbers[rows >= 0], rows[rows >= 0]
            entries = Entries.unpack(self._table.get_bytes("page", rows))
            if not len(entries.pages):
                continue
            held = Members(owners[entries.pages], entries.members, entries.counts)
            chosen = np.ones(len(held), np.bool_) if choose is None else choose(held)
            after = np.where(chosen, 0, held.counts)
            touched, ids = np.unique(held.owners, return_inverse=True)
            heads = self._heads(keys.take(touched))
            self._table.touch(rows)
            self._store(rows, numbers, replace(entries, counts=after))
            self._count(heads, ids, held.counts, after)
            self._table.delete(heads[self._table.column("size")[heads] == 0])
            yield held.where(chosen)
        remaining = keys.take(np.flatnonzero(self._total("extra_pages", keys)))
        if len(remaining):
            self._resize(remaining, self._heads(remaining))

    def _heads(self, keys: Keys) -> NDArray[Any]:
        return self._table.upsert(keys.extend(np.zeros(len(keys), np.int64)))[0]

    def _total(self, column: str, keys: Keys, absent: int = 0) -> Ints:
        heads = self._table.find(keys.extend(np.zeros(len(keys), np.int64)))
        values = np.full(len(keys), absent, np.int64)
        values[heads >= 0] = self._table.column(column)[heads[heads >= 0]]
        return values

    def _page_pieces(self, keys: Keys, about: int | None) -> Iterator[tuple[Ints, Ints]]:
        pages = self._total("extra_pages", keys, absent=-1) + 1
        if about is not None and pages.any():
            wanted = -(-about * pages // np.maximum(self.sizes(keys), 1))
            pages = np.minimum(pages, wanted)
        return run_pieces(pages, _PAGES_PER_PIECE)

    def _load(self, page_keys: Keys) -> Entries:
        rows = self._table.find(page_keys)
        present = np.flatnonzero(rows >= 0)
        entries = Entries.unpack(self._table.get_bytes("page", rows[present]))
        return replace(entries, pages=present[entries.pages])

    def _store(self, rows: NDArray[Any], numbers: Ints, entries: Entries) -> None:
        pages = entries.pack(len(rows))
        self._table.set_bytes("page", rows, pages)
        self._table.delete(rows[(np.diff(pages.offsets) == 0) & (numbers > 0)])

    def _count(self, heads: NDArray[Any], owners: NDArray[Any], before: Ints, after: Ints) -> None:
        size = (after != 0).astype(np.int64) - (before != 0)
        live = (after > 0).astype(np.int64) - (before > 0)
        self._table.column("size")[heads] += totals(owners, size, len(heads))
        self._table.column("live")[heads] += totals(owners, live, len(heads))

    def _resize(self, keys: Keys, heads: NDArray[Any]) -> None:
        """Split full pages, merge sparse ones, and forget the keys that are empty."""
        size = self._table.column("size")[heads]
        old = self._table.column("extra_pages")[heads] + 1
        most = np.maximum(-(-size // _SPARSE_PAGE), old - _MOST_PAGES_MERGED)
        new = np.clip(old, -(-size // _FULL_PAGE), most)
        self._table.delete(heads[size == 0])
        resized = np.flatnonzero((new != old) & (size > 0))
        if not len(resized):
            return
        old, new = old[resized], new[resized]
        self._table.column("extra_pages")[heads[resized]] = new - 1
        fewer = np.minimum(old, new)
        owners, steps = runs(np.abs(new - old))
        outer = fewer[owners] + steps
        inner = page_of(outer, fewer[owners])
        places = np.unique(np.concatenate([owners << 32 | outer, owners << 32 | inner]))
        owners, numbers = places >> 32, places & 0xFFFFFFFF
        rows, _ = self._table.upsert(keys.take(resized[owners]).extend(numbers))
        entries = Entries.unpack(self._table.get_bytes("page", rows))
        owners = owners[entries.pages]
        targets = np.searchsorted(places, owners << 32 | page_of(entries.hashes, new[owners]))
        self._store(rows, numbers, replace(entries, pages=targets))

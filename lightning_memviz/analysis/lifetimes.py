"""Pairs one device's allocations with their frees, and with what the censuses saw."""

from itertools import pairwise

import numpy as np

from lightning_memviz.analysis.book import Ints
from lightning_memviz.events import RESULT, Allocations, Buckets, Piece, Recording
from lightning_memviz.records import BUCKETS, COMMUNICATION, HOST, INPUTS, RETAINED

CUDA_BLOCK = 512


class Lifetimes:
    """Blocks in order of birth, with moments as in ``records.Ledger``. Each later census is a moment too."""

    def __init__(self, recording: Recording, device: str) -> None:
        events = recording.allocations.get(device, Allocations())
        self.size: list[int] = []
        self.born: list[int] = []
        self.died: list[int] = []
        self.names: dict[int, list[Piece]] = {}
        self.found: set[int] = set()  # blocks known from a census alone
        self.results: set[int] = set()
        self.overwritten: list[int] = []  # blocks whose free was missed, which a reuse of their address showed
        self.last_seen: dict[int, int] = {}  # the last moment at which a block was glimpsed
        self.requested: list[int] = []
        self.exact = events.initial is not None  # every block is known, and a census only names them
        self.counted = self.exact or bool(events.total)  # the allocator reports every free
        self.live: dict[int, int] = {}

        sightings = [each.held.get(device, {}) for each in recording.sightings]
        deaths = [] if self.counted else [death for death in recording.deaths if death[1] == device]
        if events.failed is not None:  # a moment of its own, at which nothing changes
            deaths.append((events.failed, device, 0))
        glimpses = recording.glimpses if device == HOST else []
        notes = (*deaths, *glimpses, *recording.sightings[1:])
        times = np.array([*events.time, *(note[0] for note in notes)], dtype=np.int64)
        order = np.argsort(times, kind="stable")
        self.times: Ints = np.concatenate([[recording.start], np.maximum(times[order], recording.start)])
        self.end = len(self.times)
        self.totals = None if self.exact else self._totals(events, order, recording.start_totals.get(device))
        self.reserved = None
        if events.reserved or events.initial_reserved is not None:
            first = events.reserved[0] if events.initial_reserved is None else events.initial_reserved
            self.reserved = _by_moment(first, events.reserved, order)
        for address, (size, requested) in (events.initial or {}).items():
            self.live[address] = self._add(size, 0, requested)

        start = sightings[0] if sightings else {}
        self._rounding = 1
        if device.startswith("cuda") and self.totals is not None:
            rounded = sum(_round_up(_size(pieces), CUDA_BLOCK) for pieces in start.values())
            self._rounding = CUDA_BLOCK if rounded <= self.totals[0] else 1  # cudaMallocAsync does not round
        self._hidden_buckets = 0
        self._sight(start, 0)
        if recording.buckets and recording.buckets.device == device:
            seen = sum(self.requested[block] for block, pieces in self.names.items() if _is_bucket(pieces))
            self._hidden_buckets = max(recording.buckets.size - seen, 0)
        hidden = self._add_hidden_buckets(recording.buckets) if recording.buckets and self._hidden_buckets else []

        self._play(
            events, order.tolist(), [death[2] for death in deaths], [each[1] for each in glimpses], sightings[1:]
        )
        if sightings and not self.exact:
            self._reconcile(sightings[-1], heard=device in recording.measured)
        if hidden and recording.buckets and recording.buckets.may_be_rebuilt:
            self._follow_rebuild(hidden, recording.buckets.size)

    def _totals(self, events: Allocations, order: Ints, at_start: int | None) -> Ints | None:
        """The allocator's own count at each moment."""
        if not events.total:
            return None if at_start is None else np.full(self.end, at_start, dtype=np.int64)
        first = int(order[order < len(events.total)][0])
        return _by_moment(events.total[first] - events.size[first], events.total, order)

    def _play(
        self,
        events: Allocations,
        order: list[int],
        deaths: list[int],
        glimpses: list[int],
        sightings: list[dict[int, list[Piece]]],
    ) -> None:
        live, sizes, born, died, end = self.live, self.size, self.born, self.died, self.end
        addresses, amounts, count = events.address, events.size, len(events.size)
        for moment, index in enumerate(order, 1):
            if index < count:
                address, amount = addresses[index], amounts[index]
                block = live.pop(address, None)
                if block is not None:
                    died[block] = moment
                    if amount > 0:
                        self.overwritten.append(block)
                    elif self.counted:
                        sizes[block] = max(sizes[block], -amount)
                if amount > 0:
                    live[address] = len(sizes)
                    sizes.append(amount)
                    self.requested.append(events.requested[index] if events.requested else amount)
                    born.append(moment)
                    died.append(end)
            elif index < count + len(deaths):
                address = deaths[index - count]
                if live.get(address) in self.found:
                    died[live.pop(address)] = moment
            elif index < count + len(deaths) + len(glimpses):
                if (block := live.get(glimpses[index - count - len(deaths)])) is not None:
                    self.last_seen[block] = moment
            else:
                self._sight(sightings[index - count - len(deaths) - len(glimpses)], moment)

    def _sight(self, held: dict[int, list[Piece]], moment: int) -> None:
        live, names = self.live, self.names
        for address, pieces in held.items():
            block = live.get(address)
            if block is not None:
                known = names.get(block)
                if known is not None:
                    if known[0][1] == RETAINED and pieces[0][1] == INPUTS and pieces[0][3] == _size(known):
                        names[block] = pieces
                    continue
                if _size(pieces) > self.size[block]:
                    if self.exact:
                        continue
                    self.died[block] = moment
                    block = None
            if block is None:
                if self.exact or (self._hidden_buckets and _is_bucket(pieces)):
                    continue
                block = live[address] = self._add(_round_up(_size(pieces), self._rounding), moment, _size(pieces))
            if pieces[0][1] == RESULT:
                self.results.add(block)
            else:
                names[block] = pieces

    def _add(self, size: int, moment: int, requested: int) -> int:
        self.found.add(len(self.size))
        self.requested.append(requested)
        self.size.append(size)
        self.born.append(moment)
        self.died.append(self.end)
        return len(self.size) - 1

    def _add_hidden_buckets(self, buckets: Buckets) -> list[int]:
        """Where every block is known, they are among those without a name. Else one block stands for them."""
        left, blocks = self._hidden_buckets, []
        if self.exact:
            unnamed = [block for block in self.live.values() if block not in self.names]
            known = {*buckets.first_sizes, *buckets.rebuilt_sizes}
            unnamed.sort(key=lambda block: (self.requested[block] in known, self.size[block]))
            old = [] if buckets.may_be_rebuilt else [*buckets.first_sizes]  # NCCL may hold these for a while
            for block in reversed(unnamed):
                if (size := self.requested[block]) <= left:
                    left -= size
                elif size in old:
                    old.remove(size)
                else:
                    continue
                blocks.append(block)
        else:
            blocks.append(self._add(left, 0, left))
        self._name_as_buckets(blocks)
        return blocks

    def _name_as_buckets(self, blocks: list[int]) -> None:
        for block in blocks:
            self.names[block] = [("", COMMUNICATION, BUCKETS, self.requested[block], 0)]

    def _reconcile(self, last: dict[int, list[Piece]], *, heard: bool) -> None:
        """FSDP frees a gathered storage by resizing it, which no weak reference sees."""
        for address, block in self.live.items():
            missing = block in self.found and address not in last and self.born[block] < self.end - 1
            if missing and (not heard or (block in self.names and self.names[block][0][1] == COMMUNICATION)):
                self.died[block] = self.end - 1

    def _follow_rebuild(self, old: list[int], size: int) -> None:
        """DDP drops its first buckets and makes new ones in a row: ownerless blocks, of the same size together."""
        survivors = [
            block
            for block in sorted(self.live.values())
            if block not in self.found
            and block not in self.results
            and (block not in self.names or _is_bucket(self.names[block]))
        ]
        first = total = 0
        for last, block in enumerate(survivors):
            total += self.requested[block]
            while total > size:
                total -= self.requested[survivors[first]]
                first += 1
            run = survivors[first : last + 1]
            if total == size and all(b - a <= 2 for a, b in pairwise(run)):
                for block in () if self.exact else old:
                    self.died[block] = self.born[run[0]]
                self._name_as_buckets(run)
                return


def _by_moment(at_start: int, after_events: list[int], order: Ints) -> Ints:
    is_event = order < len(after_events)
    values: Ints = np.concatenate([[at_start], np.array(after_events, dtype=np.int64)[order[is_event]]])
    return values.take(np.concatenate([[0], np.cumsum(is_event)]))


def _size(pieces: list[Piece]) -> int:
    return pieces[0][3] if len(pieces) == 1 else sum(piece[3] for piece in pieces)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _is_bucket(pieces: list[Piece]) -> bool:
    return pieces[0][1] == COMMUNICATION and pieces[0][2] == BUCKETS

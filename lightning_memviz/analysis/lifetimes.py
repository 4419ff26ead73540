"""Pairs one device's allocations with their frees, and with what the censuses saw."""

from itertools import pairwise

import numpy as np

from lightning_memviz.analysis.book import Ints
from lightning_memviz.events import RESULT, Allocations, Piece, Recording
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
        self.counted = bool(events.total)  # the allocator reports every free, and its own total
        self._live: dict[int, int] = {}

        sightings = [each.held.get(device, {}) for each in recording.sightings]
        deaths = [] if self.counted else [death for death in recording.deaths if death[1] == device]
        host = recording.allocations.get(HOST)
        if host and host.failed is not None:  # a moment of its own, at which nothing changes
            deaths.append((host.failed, device, 0))
        glimpses = recording.glimpses if device == HOST else []
        notes = (*deaths, *glimpses, *recording.sightings[1:])
        times = np.array([*events.time, *(note[0] for note in notes)], dtype=np.int64)
        order = np.argsort(times, kind="stable")
        self.times: Ints = np.concatenate([[recording.start], np.maximum(times[order], recording.start)])
        self.end = len(self.times)
        self.totals = self._totals(events, order, recording.start_totals.get(device))

        start = sightings[0] if sightings else {}
        self._rounding = 1
        if device.startswith("cuda") and self.totals is not None:
            rounded = sum(_round_up(_size(pieces), CUDA_BLOCK) for pieces in start.values())
            self._rounding = CUDA_BLOCK if rounded <= self.totals[0] else 1  # cudaMallocAsync does not round
        self._hidden_buckets = 0
        self._sight(start, 0)
        if recording.buckets and recording.buckets.device == device:
            seen = sum(self.size[block] for block, pieces in self.names.items() if _is_bucket(pieces))
            self._hidden_buckets = max(recording.buckets.size - seen, 0)
        hidden = self._add_hidden_buckets()

        self._play(
            events, order.tolist(), [death[2] for death in deaths], [each[1] for each in glimpses], sightings[1:]
        )
        if sightings:
            self._reconcile(sightings[-1], heard=device in recording.measured)
        if hidden is not None and recording.buckets and recording.buckets.may_be_rebuilt:
            self._follow_rebuild(hidden, recording.buckets.size)

    def _totals(self, events: Allocations, order: Ints, at_start: int | None) -> Ints | None:
        """The allocator's own count at each moment."""
        if not events.total:
            return None if at_start is None else np.full(self.end, at_start, dtype=np.int64)
        is_event = order < len(events.total)
        heard = order[is_event]
        first = int(heard[0])
        totals: Ints = np.concatenate([[events.total[first] - events.size[first]], np.array(events.total)[heard]])
        return totals.take(np.concatenate([[0], np.cumsum(is_event)]))

    def _play(
        self,
        events: Allocations,
        order: list[int],
        deaths: list[int],
        glimpses: list[int],
        sightings: list[dict[int, list[Piece]]],
    ) -> None:
        live, sizes, born, died, end = self._live, self.size, self.born, self.died, self.end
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
        live, names = self._live, self.names
        for address, pieces in held.items():
            block = live.get(address)
            if block is not None:
                known = names.get(block)
                if known is not None:
                    if known[0][1] == RETAINED and pieces[0][1] == INPUTS and pieces[0][3] == _size(known):
                        names[block] = pieces
                    continue
                if _size(pieces) > self.size[block]:
                    self.died[block] = moment
                    block = None
            if block is None:
                if self._hidden_buckets and _is_bucket(pieces):
                    continue
                block = live[address] = self._add(_round_up(_size(pieces), self._rounding), moment)
            if pieces[0][1] == RESULT:
                self.results.add(block)
            else:
                names[block] = pieces

    def _add(self, size: int, moment: int) -> int:
        self.found.add(len(self.size))
        self.size.append(size)
        self.born.append(moment)
        self.died.append(self.end)
        return len(self.size) - 1

    def _add_hidden_buckets(self) -> int | None:
        if not self._hidden_buckets:
            return None
        block = self._add(self._hidden_buckets, 0)
        self.names[block] = [("", COMMUNICATION, BUCKETS, self._hidden_buckets, 0)]
        return block

    def _reconcile(self, last: dict[int, list[Piece]], *, heard: bool) -> None:
        """FSDP frees a gathered storage by resizing it, which no weak reference sees."""
        for address, block in self._live.items():
            missing = block in self.found and address not in last and self.born[block] < self.end - 1
            if missing and (not heard or (block in self.names and self.names[block][0][1] == COMMUNICATION)):
                self.died[block] = self.end - 1

    def _follow_rebuild(self, old: int, size: int) -> None:
        """DDP drops its first buckets and makes new ones in a row: ownerless blocks, of the same size together."""
        survivors = [
            block
            for block in sorted(self._live.values())
            if block not in self.found
            and block not in self.results
            and (block not in self.names or _is_bucket(self.names[block]))
        ]
        first = total = 0
        for last, block in enumerate(survivors):
            total += self.size[block]
            while total - self.size[survivors[first]] >= size:
                total -= self.size[survivors[first]]
                first += 1
            run = survivors[first : last + 1] if total >= size else []
            slack = 2**20 * len(run) if self.counted else 0
            if run and total <= size + slack and all(b - a <= 2 for a, b in pairwise(run)):
                self.died[old] = self.born[run[0]]
                for new in run:
                    self.names[new] = [("", COMMUNICATION, BUCKETS, self.size[new], 0)]
                return


def _size(pieces: list[Piece]) -> int:
    return pieces[0][3] if len(pieces) == 1 else sum(piece[3] for piece in pieces)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _is_bucket(pieces: list[Piece]) -> bool:
    return pieces[0][1] == COMMUNICATION and pieces[0][2] == BUCKETS

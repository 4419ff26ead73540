"""Replays a recording into ledgers, in which every block has an owner, a category and a lifetime."""

from collections import Counter

import numpy as np

from lightning_memviz.analysis.book import Ints, Mask, column, levels
from lightning_memviz.analysis.course import COLLECTING, COMPUTING, SHARING, Course
from lightning_memviz.analysis.lifetimes import Lifetimes
from lightning_memviz.events import Allocations, Recording
from lightning_memviz.records import (
    ACTIVATIONS,
    COMMUNICATION,
    HOST,
    IN_BACKWARD,
    IN_FORWARD,
    IN_OTHER,
    INPUTS,
    OTHER,
    TEMPORARIES,
    WORKSPACE,
    Ledger,
)


def replay(recording: Recording, *, complete: bool = True) -> list[Ledger]:
    """One ledger per device, the host's last. ``complete`` is False where an exception ended the batch."""
    devices = {device for device, events in recording.allocations.items() if events.time or events.initial}
    devices.update(device for sighting in recording.sightings for device, held in sighting.held.items() if held)
    course = Course(recording.spans, recording.start)
    ordered = sorted(devices or {HOST}, key=lambda device: (device == HOST, device))
    return [_Replay(recording, course, device, complete).ledger() for device in ordered]


class _Replay:
    def __init__(self, recording: Recording, course: Course, device: str, complete: bool) -> None:
        self._recording, self._course, self._device = recording, course, device
        self._life = life = Lifetimes(recording, device)
        self._layers = {name: index for index, name in enumerate(dict.fromkeys(["", *recording.layers]))}
        self._tensors = {"": 0}

        # By moment, with one entry more for `died` of the blocks that outlive the batch:
        entry = np.searchsorted(np.array(course.times), life.times, side="right") - 1
        entry = np.append(entry, 0)
        layer_names, roles, units = zip(*course.contexts, strict=True)
        self._phase = np.array(course.phases)[entry]
        self._running = np.array([self._layer(name) for name in layer_names])[entry]
        self._role = np.array(roles)[entry]
        self._unit = np.array([-1 if unit is None else self._layer(unit) for unit in units])[entry]

        # By block:
        self._size, self._born, self._died = (np.array(x, dtype=np.int64) for x in (life.size, life.born, life.died))
        self._survives = self._died == life.end
        self._stray = self._survives.copy() if complete else np.zeros_like(self._survives)
        self._stray[list(life.results)] = False
        failed = recording.allocations[device].failed if device in recording.allocations else None
        self._failed_at = None if failed is None else int(np.searchsorted(life.times[1:], failed, "right"))
        if self._failed_at is not None and not complete:  # the exception frees blocks that backward would have used
            self._survives = self._died > self._failed_at

    def ledger(self) -> Ledger:
        life, recording = self._life, self._recording
        labels = self._by_lifetime()
        lost = self._stray.copy()
        lost[life.overwritten] = True
        if life.counted and life.totals is not None:
            self._end_where_the_total_falls(lost, life.totals)
        elif not life.exact:
            self._end_with_their_collectives(lost)
        events = recording.allocations.get(self._device, Allocations())
        self._name_workspaces(events.possible_workspaces)
        blocks = self._with_names(*labels)
        if life.totals is not None:
            blocks = np.concatenate([blocks, self._unexplained(life.totals, blocks)], axis=1)
        size, born, died, layer, category, tensor, unsharded, rounding = map(column, blocks[:, blocks[0] > 0])

        moments = np.arange(life.end)
        phase, running = self._phase[:-1], self._running[:-1]
        changes = np.flatnonzero(np.diff(phase, prepend=-1) | np.diff(running, prepend=-1))
        reserved = moments[:0] if life.reserved is None else life.reserved
        reserved_from = np.flatnonzero(np.diff(reserved, prepend=-1))
        return Ledger(
            device=self._device,
            measured=self._device in recording.measured,
            layers=list(self._layers),
            tensors=list(self._tensors),
            size=size,
            born=born,
            died=died,
            layer=layer,
            category=category,
            tensor=tensor,
            unsharded=unsharded,
            time_us=column(np.maximum.accumulate((life.times - recording.start) // 1000 - moments) + moments),
            stretch_start=column(changes),
            stretch_phase=column(phase[changes]),
            stretch_layer=column(running[changes]),
            rounding=rounding if life.exact else rounding[:0],
            reserved_from=column(reserved_from),
            reserved=column(reserved[reserved_from]),
            peak_reserved=events.peak_reserved,
            outside=recording.outside.get(self._device),
            failed_at=self._failed_at,
        )

    def _name_workspaces(self, candidates: dict[int, int]) -> None:
        """cuBLAS keeps one workspace for each stream of the forward thread, and one more for backward's thread."""
        life = self._life
        named: Counter[tuple[int, int]] = Counter()
        for block, stream in sorted((life.live[address], stream) for address, stream in candidates.items()):
            threads = 2 if block in life.found or self._phase[self._born[block]] == IN_BACKWARD else 1
            size = life.requested[block]
            if block not in life.names and block not in life.results and named[stream, size] < threads:
                named[stream, size] += 1
                life.names[block] = [("", OTHER, WORKSPACE, size, 0)]

    def _by_lifetime(self) -> tuple[Ints, Ints]:
        """The owner and category of each block, as far as when it lived can tell."""
        life, born, died = self._life, self._born, self._died
        phase, role = self._phase[born], self._role[born]

        backward = np.searchsorted(life.times, np.array(self._course.backward_starts, dtype=np.int64))
        following = np.searchsorted(backward, born, side="right")
        has_backward = following < len(backward)
        next_backward = np.append(backward, 0)[following]
        forward_end = np.searchsorted(life.times, self._course.forward_end)
        kept = np.where(
            has_backward,
            ((phase == IN_FORWARD) | (phase == IN_OTHER)) & (died >= next_backward),
            (phase == IN_FORWARD) & (self._survives | ((born < forward_end) & (died >= forward_end))),
        )
        # A backward's results that FSDP consumes are the unsharded gradients.
        freed_sharing = (self._role[died] == SHARING) & bool(self._recording.units)
        sharing = (role == SHARING) | ((phase == IN_BACKWARD) & freed_sharing)

        category = np.full(len(born), TEMPORARIES)
        category[role == COLLECTING] = COMMUNICATION
        category[kept] = ACTIVATIONS
        # A profiler's step may end between a forward and its backward.
        category[self._stray & ~(kept & has_backward & (next_backward == life.end))] = OTHER
        category[sharing | (self._stray & (role == COLLECTING))] = COMMUNICATION
        category[born == 0] = OTHER

        # Without a label, the unit that frees a block is its owner: the one that allocates it may be prefetching.
        decides = np.where(freed_sharing & (self._unit[born] < 0), died, born)
        unit = np.where(self._unit[decides] >= 0, self._unit[decides], self._units()[self._running[decides]])
        return np.where(sharing, unit, self._running[born]), category

    def _units(self) -> Ints:
        """For each layer, the innermost FSDP unit around it."""
        units = set(self._recording.units)
        around = np.zeros(len(self._layers), dtype=np.int64)
        for name, index in list(self._layers.items()) if units else ():
            while name and name not in units:
                name = name.rpartition(".")[0]
            around[index] = self._layers.get(name, 0)
        return around

    def _end_where_the_total_falls(self, lost: Mask, totals: Ints) -> None:
        """A free on a thread that is not profiled has no event, but the allocator's next total shows it."""
        candidates = sorted(np.flatnonzero(lost).tolist(), key=lambda block: -self._size[block])
        falls = -np.diff(totals - levels(self._size, self._born, self._died, len(totals)))
        for moment in (np.flatnonzero(falls > 0) + 1).tolist() if candidates else ():
            gap, freed = falls[moment - 1], []
            for block in candidates:
                if self._born[block] < moment < self._died[block] and self._size[block] <= gap:
                    gap -= self._size[block]
                    freed.append(block)
            if not gap:
                self._died[freed] = moment

    def _end_with_their_collectives(self, lost: Mask) -> None:
        """On the host, a free is lost when a gloo thread drops the last reference.

        That happens only if the caller let go first, which is mostly right after the collective. So such a block ends
        with the stretch of communication that made it, or after it was last seen to be held.
        """
        life, role = self._life, self._role[self._born]
        lost[list(life.names)] = False
        lost &= role != COMPUTING
        computing = np.flatnonzero(self._role == COMPUTING)  # the extra last entry is one
        ends = computing[np.searchsorted(computing, self._born[lost])]
        seen = np.zeros_like(self._born)
        seen[list(life.last_seen)] = list(life.last_seen.values())
        self._died[lost] = np.minimum(self._died[lost], np.maximum(ends, seen[lost] + 1))

    def _with_names(self, owner: Ints, category: Ints) -> Ints:
        """The eight columns of the blocks, each named one divided into its pieces."""
        names = self._life.names
        blocks: list[int] = []
        rows: list[int] = []
        unnamed = np.ones(len(owner), dtype=bool)
        layers, tensors = self._layers, self._tensors
        for block, pieces in names.items():
            # What one layer made and another is given is no input of the batch.
            if pieces[0][1] == INPUTS and owner[block] and block not in self._life.found:
                continue
            rounding = self._life.size[block]
            for layer, kind, tensor, size, unsharded in pieces:
                blocks.append(block)
                rounding -= size
                rows += (
                    size,
                    layers.setdefault(layer, len(layers)),
                    kind,
                    tensors.setdefault(tensor, len(tensors)),
                    unsharded,
                    0,
                )
            rows[-6] += rounding
            rows[-1] = min(self._life.size[block] - self._life.requested[block], rows[-6])
        named = np.array(blocks, dtype=np.int64)
        unnamed[named] = False
        sizes, *labels = np.array(rows, dtype=np.int64).reshape(-1, 6).T
        nothing, added = np.zeros_like(owner), self._size - np.array(self._life.requested, dtype=np.int64)
        return np.concatenate(
            [
                np.array([sizes, self._born[named], self._died[named], *labels]),
                np.array([self._size, self._born, self._died, owner, category, nothing, nothing, added])[:, unnamed],
            ],
            axis=1,
        )

    def _unexplained(self, totals: Ints, blocks: Ints) -> Ints:
        """Blocks for what the allocator counts beyond ours, a new one each time that this changes."""
        rest = np.maximum(totals - levels(blocks[0], blocks[1], blocks[2], len(totals)), 0)
        born = np.flatnonzero(np.diff(rest, prepend=-1))
        nothing = np.zeros_like(born)
        return np.array(
            [rest[born], born, np.append(born[1:], len(totals)), nothing, nothing + OTHER, nothing, nothing, nothing]
        )

    def _layer(self, name: str) -> int:
        return self._layers.setdefault(name, len(self._layers))

"""The fourth pass: gives an operator, a shape, a dtype and a line to the blocks that are held at the peak.

A block's time tells its line. Its size tells which of the tensors that were made at that line it is.
"""

import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_memviz.model.blocks import Ints, Mask
from lightning_memviz.model.labels import COMMUNICATION, IN_BACKWARD, IN_OPTIMIZER, PARAMETERS, PHASES
from lightning_memviz.model.names import lineage
from lightning_memviz.model.origins import NOWHERE, Layout, Line, Origin, Place, Places, SeenTensor
from lightning_memviz.replay.draft import Draft

_OPTIMIZER_STEP = "optimizer_step"
_MAX_SEMAPHORES = 4096  # in bytes


class _Candidate(NamedTuple):
    op: str
    layout: Layout


def describe(draft: Draft) -> None:
    """The blocks that are held when an allocation fails are described too."""
    if not draft.recording.origins.threads or not draft.is_measured:
        return
    blocks = draft.blocks
    chosen = blocks.alive(int(blocks.totals(draft.event_count).argmax()))
    if draft.failed_at is not None:
        chosen |= blocks.alive(draft.failed_at)
    chosen &= ~blocks.from_scan
    chosen[list(draft.origins)] = False
    if chosen.any():
        matcher = _Matcher(draft, chosen)
        draft.origins.update((block, matcher.origin_of(block)) for block in np.flatnonzero(chosen).tolist())


class _Block(NamedTuple):
    key: Hashable  # the same for the blocks that have the same candidates
    place: Place
    size: int
    layer: int
    phase: int


class _Matcher:
    def __init__(self, draft: Draft, chosen: Mask) -> None:
        origins, blocks = draft.recording.origins, draft.blocks
        self._draft = draft
        self._layer_names = list(draft.layers)
        self._times: list[int] = [*draft.times.tolist(), sys.maxsize]

        # Only the blocks that may be like a chosen one are looked at.
        sizes, running = blocks.requested, draft.running.select(blocks.allocated_at)
        kinds = (sizes * len(draft.layers) + running.layer) * len(PHASES) + running.phase
        wanted = np.flatnonzero(np.isin(kinds, kinds[chosen]) & ~blocks.from_scan)
        places = _places_at(origins.threads, draft.times[blocks.allocated_at[wanted]])
        columns = (each[wanted].tolist() for each in (kinds, sizes, running.layer, running.phase))
        self._blocks: dict[int, _Block] = {}
        self._alike: dict[Hashable, list[int]] = defaultdict(list)  # in the order of their allocation
        for block, place, kind, size, layer, phase in zip(wanted.tolist(), places, *columns, strict=True):
            key = kind, place[0], id(place[1])
            self._blocks[block] = _Block(key, place, size, layer, phase)
            self._alike[key].append(block)

        self._results: dict[tuple[int, Line | None, int], list[_Candidate]] = defaultdict(list)
        layers = draft.layers_at([call.time for call in origins.calls]).tolist()
        for call, layer in zip(origins.calls, layers, strict=True):
            for layout in call.results:
                self._results[layer, call.line, layout.size].append(_Candidate(call.name, layout))

        self._seen: dict[int, list[tuple[SeenTensor, int]]] = defaultdict(list)  # by address, with the call's layer
        layers = draft.layers_at([seen.call.time if seen.call else 0 for seen in origins.seen]).tolist()
        for seen, layer in zip(origins.seen, layers, strict=True):
            self._seen[seen.address].append((seen, layer))

    @cached_property
    def _parameters(self) -> dict[int, list[_Candidate]]:
        by_size = defaultdict(list)
        for slices in self._draft.recording.scans[0].storages.get(self._draft.device, {}).values():
            for each in slices:
                if each.category == PARAMETERS and each.layout:
                    by_size[each.size].append(_Candidate(_OPTIMIZER_STEP, each.layout))
        return by_size

    def origin_of(self, block: int) -> Origin:
        key, (line, operator), size, layer, phase = self._blocks[block]
        if self._draft.blocks.category[block] == COMMUNICATION:
            return Origin(line=line)
        if operator:
            op = operator.name
            candidates = [_Candidate(op, each) for each in operator.layouts if each.size == size]
        elif phase == IN_OPTIMIZER:
            op, candidates = _OPTIMIZER_STEP, self._parameters[size]
        else:
            op, candidates = "", self._results_at(layer, phase, line, size)

        seen_op, seen_layout = self._as_seen(block, line, size, layer)
        if seen_layout:
            candidates = [each for each in candidates if each.layout.dtype == seen_layout.dtype]
        if not candidates:
            return Origin(op or seen_op, seen_layout or self._as_raw_bytes(block, size), line)
        alike = self._alike[key]
        position = bisect_left(alike, block)
        if operator:  # its candidates are in the order of their likelihood
            return Origin(op, candidates[min(position, len(candidates) - 1)].layout, line)
        if len(alike) == len(candidates) or (op == _OPTIMIZER_STEP and not len(alike) % len(candidates)):
            return Origin(*candidates[position * len(candidates) // len(alike)], line)
        return _what_they_share(candidates, seen_layout, line)

    def _as_raw_bytes(self, block: int, size: int) -> Layout | None:
        """The scratch of a CUDA reduction is no tensor. Its semaphores come right after it, and go right before it."""
        blocks = self._draft.blocks
        start, following = blocks.allocated_at[block], block + 1
        is_scratch = (
            self._draft.is_exact
            and following < len(blocks.size)
            and (blocks.allocated_at[following], blocks.freed_at[following]) == (start + 1, start + 2)
            and blocks.freed_at[block] == start + 3
            and blocks.size[following] <= _MAX_SEMAPHORES
        )
        return Layout((size,), "uint8", size) if is_scratch else None

    def _results_at(self, layer: int, phase: int, line: Line | None, size: int) -> list[_Candidate]:
        """What a checkpointed function computes again outside any module is counted to a layer further in."""
        if phase != IN_BACKWARD:
            return self._results[layer, line, size]
        outer = (self._draft.layers.get(name, 0) for name in lineage(self._layer_names[layer]))
        return next(filter(None, (self._results[each, line, size] for each in outer)), [])

    def _as_seen(self, block: int, line: Line | None, size: int, layer: int) -> tuple[str, Layout | None]:
        """The tensor that was found at the block's address. What saved it has made it if both have one place."""
        blocks, found = self._draft.blocks, None
        start, end = self._times[blocks.allocated_at[block]], self._times[blocks.freed_at[block]]
        for seen, seen_in in self._seen.get(int(blocks.address[block]), ()):
            if start <= seen.time < end and seen.layout.size == size:
                if seen.call and seen_in == layer and seen.call.line in (line, None):
                    return seen.call.name, seen.layout
                found = found or seen.layout
        return "", found


def _what_they_share(candidates: Sequence[_Candidate], seen: Layout | None, line: Line | None) -> Origin:
    """A line has allocated more or fewer blocks of this size than it has results, so their order tells nothing."""
    layouts = {each.layout for each in candidates}
    layout = layouts.pop() if len(layouts) == 1 else seen
    return Origin(" or ".join(dict.fromkeys(each.op for each in candidates)), layout, line)


def _places_at(threads: list[Places], times: Ints) -> list[Place]:
    """All threads share one timeline, because the training thread waits while backward runs on another."""
    starts = np.array([0, *(time for thread in threads for time in thread.times)], dtype=np.int64)
    places = [NOWHERE, *(place for thread in threads for place in thread.places)]
    order = np.argsort(starts, kind="stable")
    return [places[each] for each in order[np.searchsorted(starts[order], times, side="right") - 1].tolist()]

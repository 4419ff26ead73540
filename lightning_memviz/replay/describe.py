"""The fifth pass gives an operator, a shape, a dtype and a line to the blocks that are held at the peak.

A block's time tells its line. Its size tells which of the tensors that were made at that line it is.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_memviz.model.blocks import Ints, Mask
from lightning_memviz.model.events import StorageSlice
from lightning_memviz.model.labels import COMMUNICATION, GRADIENTS, IN_BACKWARD, IN_OPTIMIZER, OPTIMIZER, PHASES, UPDATE
from lightning_memviz.model.names import lineage
from lightning_memviz.model.origins import NOWHERE, ForwardCall, Layout, Line, Origin, Place, Places, SeenTensor
from lightning_memviz.replay.draft import Draft

_MAX_SEMAPHORES = 4096  # in bytes. A reduction's semaphores are a few counters, so a larger block is something else.
_RESOLUTION = 1000  # of the CUDA allocator's times, in nanoseconds


class _Candidate(NamedTuple):
    op: str
    layout: Layout
    call: ForwardCall | None = None


def describe(draft: Draft, also: Sequence[int] = ()) -> None:
    """Describes the blocks at the peak, those at a failure, and those that outlive the batch with no owner."""
    if not draft.recording.origins.threads or not draft.is_measured:
        return
    blocks = draft.blocks
    chosen = blocks.alive(draft.peak_event())
    if draft.failed_at is not None:
        chosen |= blocks.alive(draft.failed_at)
    chosen |= draft.left_behind() & draft.unnamed()
    chosen[list(also)] = True
    chosen &= ~blocks.from_scan
    chosen[list(draft.origins)] = False
    if chosen.any():
        draft.origins.update(_Matcher(draft, chosen).origins())


class _Alike(NamedTuple):
    """These blocks have the same candidates."""

    place: Place
    size: int
    layer: int
    phase: int
    blocks: list[int]  # in the order of their allocation


class _Matcher:
    def __init__(self, draft: Draft, chosen: Mask) -> None:
        origins = draft.recording.origins
        self._draft = draft
        self._chosen = set(np.flatnonzero(chosen).tolist())
        self._layer_names = list(draft.layers)
        # The user's own work just before an update, such as measuring the gradients, is in its phase too.
        outer_lines = [line for line, _ in origins.threads[0].places[:1]]  # such as that of `trainer.fit`
        self._update_lines = {None, *outer_lines, *origins.update_lines}
        self._times: list[int] = [*draft.times.tolist(), sys.maxsize]
        self._alike = _groups_of_alike(draft, chosen)
        self._results = _results_of_forward(draft)
        self._seen: dict[int, list[SeenTensor]] = defaultdict(list)  # by address
        for seen in origins.seen:
            self._seen[seen.address].append(seen)

    @cached_property
    def _updated(self) -> dict[int, list[_Candidate]]:
        """Returns what the optimizer works on, by size.

        Its state is in its own order. Without state, the gradients tell.
        """
        found: dict[int, list[_Candidate]] = {}
        for category in (GRADIENTS, OPTIMIZER):
            for size, by_parameter in _scanned_layouts(self._draft, category).items():
                found[size] = [_Candidate(UPDATE, each) for each in by_parameter.values()]
        return found

    def origins(self) -> Iterator[tuple[int, Origin]]:
        for alike in self._alike:
            (line, operator), size, layer, phase, blocks = alike
            if self._chosen.isdisjoint(blocks):
                continue
            if operator:
                candidates = [_Candidate(operator.name, each) for each in operator.layouts if each.size == size]
                yield from self._match(alike, blocks, candidates, operator.name)
            elif phase == IN_OPTIMIZER and line in self._update_lines:
                yield from self._match(alike, blocks, self._updated.get(size, []), UPDATE)
            else:
                for part, candidates in self._split(blocks, self._results_at(layer, phase, line, size)):
                    yield from self._match(alike, part, candidates, "")

    def _split(self, blocks: list[int], candidates: list[_Candidate]) -> Iterator[tuple[list[int], list[_Candidate]]]:
        """Splits both lists at each result whose address is known.

        Operators in place and tensors without a node upset the order.
        """
        known = {each.call.address: at for at, each in enumerate(candidates) if each.call and each.call.address}
        next_block = 0
        next_candidate = 0
        if known and len(blocks) > 1:
            addresses = self._draft.blocks.address[blocks].tolist()
            last_at = {address: position for position, address in enumerate(addresses)}
            for position, address in enumerate(addresses):
                at = known.get(address, -1)
                if at >= next_candidate and last_at[address] == position:
                    yield blocks[next_block:position], candidates[next_candidate:at]
                    yield [blocks[position]], [candidates[at]]
                    next_block = position + 1
                    next_candidate = at + 1
        yield blocks[next_block:], candidates[next_candidate:]

    def _match(
        self, alike: _Alike, blocks: list[int], all_candidates: list[_Candidate], op: str
    ) -> Iterator[tuple[int, Origin]]:
        line, operator = alike.place
        by_dtype: dict[str, list[_Candidate]] = {}
        shared: dict[Layout | None, Origin] = {}
        for position, block in enumerate(blocks):
            if block not in self._chosen:
                continue
            if self._draft.blocks.category[block] == COMMUNICATION:
                yield block, self._draft.roles.get(block, Origin())._replace(line=line)
                continue
            sighting = self._sighting(block, alike.size)
            seen = None
            candidates = all_candidates
            if sighting:
                seen = sighting.layout
                if seen.dtype not in by_dtype:
                    by_dtype[seen.dtype] = [each for each in all_candidates if each.layout.dtype == seen.dtype]
                candidates = by_dtype[seen.dtype]
            count = len(candidates)
            is_their_argument = count and sighting and sighting.is_argument and sighting.call is candidates[0].call
            if not candidates or is_their_argument:
                origin = Origin(op or self._op_of(block, sighting), seen or self._as_raw_bytes(block, alike.size), line)
            elif operator:  # its candidates are in the order of their likelihood
                origin = Origin(op, candidates[min(position, count - 1)].layout, line)
            elif len(blocks) == count or (op == UPDATE and not len(blocks) % count):
                found = candidates[position * count // len(blocks)]
                origin = Origin(found.op, found.layout, line)
            else:
                if seen not in shared:
                    shared[seen] = _what_they_share(candidates, seen, line)
                origin = shared[seen]
            yield block, origin

    def _as_raw_bytes(self, block: int, size: int) -> Layout | None:
        """Returns a layout of bytes if the block is the scratch of a CUDA reduction.

        That scratch is no tensor. Its semaphores come right after it, and go right before it.
        """
        blocks = self._draft.blocks
        following = block + 1
        if not self._draft.is_exact or following >= len(blocks.size):
            return None
        start = blocks.allocated_at[block]
        is_scratch = (
            blocks.allocated_at[following] == start + 1
            and blocks.freed_at[following] == start + 2
            and blocks.freed_at[block] == start + 3
            and blocks.size[following] <= _MAX_SEMAPHORES
        )
        if not is_scratch:
            return None
        return Layout((size,), "uint8", size)

    def _results_at(self, layer: int, phase: int, line: Line | None, size: int) -> list[_Candidate]:
        """Returns the results of forward that a block may be.

        What a checkpointed function computes again outside any module is counted to a layer further in.
        """
        if phase != IN_BACKWARD:
            return self._results[layer, line, size]
        for name in lineage(self._layer_names[layer]):
            outer = self._draft.layers.get(name, 0)
            if results := self._results[outer, line, size]:
                return results
        return []

    def _sighting(self, block: int, size: int) -> SeenTensor | None:
        """Returns the tensor that was found at the block's address, as the first operator to keep it had it."""
        blocks = self._draft.blocks
        start = self._times[blocks.allocated_at[block]]
        end = self._times[blocks.freed_at[block]]

        def first_kept(seen: SeenTensor) -> tuple[int, bool]:
            if seen.call:
                return seen.call.time, seen.is_argument
            return end, seen.is_argument

        at_address = self._seen.get(int(blocks.address[block]), ())
        found = (each for each in at_address if start <= each.time < end and each.layout.size == size)
        return min(found, key=first_kept, default=None)

    def _op_of(self, block: int, seen: SeenTensor | None) -> str:
        """Returns the operator of a block that is no node's result.

        An operator has made what it keeps, unless that is older than it.
        """
        if not seen or not seen.call:
            return ""
        is_older = self._times[self._draft.blocks.allocated_at[block]] + _RESOLUTION < seen.call.time
        if seen.is_argument or is_older:
            return f"input of {seen.call.name}"
        return seen.call.name


def _groups_of_alike(draft: Draft, chosen: Mask) -> list[_Alike]:
    """Groups the blocks by place, size, layer and phase. Only those that may be like a chosen one are looked at."""
    blocks = draft.blocks
    sizes = blocks.requested
    running = draft.running.select(blocks.allocated_at)
    kinds = (sizes * len(draft.layers) + running.layer) * len(PHASES) + running.phase  # the three in one number
    wanted = np.flatnonzero(np.isin(kinds, kinds[chosen]) & ~blocks.from_scan)
    places = _places_at(draft.recording.origins.threads, draft.times[blocks.allocated_at[wanted]])
    columns = (each[wanted].tolist() for each in (kinds, sizes, running.layer, running.phase))
    groups: dict[Hashable, _Alike] = {}
    for block, place, kind, size, layer, phase in zip(wanted.tolist(), places, *columns, strict=True):
        line, operator = place
        key = kind, line, id(operator)
        if key not in groups:
            groups[key] = _Alike(place, size, layer, phase, [])
        groups[key].blocks.append(block)
    return list(groups.values())


def _results_of_forward(draft: Draft) -> dict[tuple[int, Line | None, int], list[_Candidate]]:
    """Returns the results of forward's operators, by layer, line and size."""
    calls = draft.recording.origins.calls
    layers = draft.layers_at([call.time for call in calls]).tolist()
    results = defaultdict(list)
    for call, layer in zip(calls, layers, strict=True):
        for layout in call.results:
            results[layer, call.line, layout.size].append(_Candidate(call.name, layout, call))
    return results


def _scanned_layouts(draft: Draft, category: int) -> dict[int, dict[Hashable, Layout]]:
    """Returns the layouts that the scans found in one category, by size and parameter."""
    layouts: dict[int, dict[Hashable, Layout]] = defaultdict(dict)
    for scan in reversed(draft.recording.scans):
        for slices in scan.storages.get(draft.device, {}).values():
            first = slices[0]
            if first.category != category:
                continue
            if layout := _layout_of(slices):
                parameter = first.tensor.partition(".")[0]
                layouts[layout.size][first.layer, parameter] = layout
    return layouts


def _layout_of(slices: list[StorageSlice]) -> Layout | None:
    """Returns the layout of a whole storage. One that is divided among parameters is flat."""
    first = slices[0].layout
    if len(slices) == 1 or not first:
        return first
    size = sum(each.size for each in slices)
    elements = size * math.prod(first.shape) // first.size
    return Layout((elements,), first.dtype, size)


def _what_they_share(candidates: Sequence[_Candidate], seen: Layout | None, line: Line | None) -> Origin:
    """Returns what all candidates have in common.

    A line has allocated more or fewer blocks of this size than it has results, so their order tells nothing.
    """
    layouts = {each.layout for each in candidates}
    layout = seen
    if len(layouts) == 1:
        layout = layouts.pop()
    ops = dict.fromkeys(each.op for each in candidates)
    return Origin(" or ".join(ops), layout, line)


def _places_at(threads: list[Places], times: Ints) -> list[Place]:
    """Returns the place at each time.

    All threads share one timeline, because the training thread waits while backward runs on another.
    """
    start_times = [0]
    places = [NOWHERE]
    for thread in threads:
        start_times += thread.times
        places += thread.places
    starts = np.array(start_times, dtype=np.int64)
    order = np.argsort(starts, kind="stable")
    latest = order[np.searchsorted(starts[order], times, side="right") - 1]
    return [places[each] for each in latest.tolist()]

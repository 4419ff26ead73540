"""The first pass pairs one device's allocations with their frees, and with what the tensor scans found."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from lightning_memviz.model.blocks import Ints, as_ints
from lightning_memviz.model.events import RESULT, DeviceEvents, Event, Recording, StorageFreed, StorageSlice, TensorScan
from lightning_memviz.model.labels import INPUTS, RETAINED
from lightning_memviz.replay.allocator_history import BLOCK_STEP
from lightning_memviz.replay.draft import Draft, DraftBlocks
from lightning_memviz.replay.phases import PhaseTimeline


@dataclass(slots=True)
class _FailureTime:
    time: int


class _EventColumns(NamedTuple):
    time: Sequence[int] = ()
    address: Sequence[int] = ()
    size: Sequence[int] = ()
    rounding: Sequence[int] = ()
    reserved: Sequence[int | None] = ()
    total: Sequence[int | None] = ()


_Note = TensorScan | StorageFreed | _FailureTime  # what happens between the allocator's events


def pair(recording: Recording, timeline: PhaseTimeline, device: str) -> Draft:
    recorded = recording.devices.get(device) or DeviceEvents()
    notes = _notes(recording, device, recorded)
    events = sorted(recorded.events, key=itemgetter(0))
    columns = _EventColumns(*zip(*events, strict=True))
    times = as_ints([recording.start, *columns.time, *map(attrgetter("time"), notes)])
    is_note = np.argsort(times[1:], kind="stable") >= len(events)
    event_numbers = np.flatnonzero(~is_note) + 1  # event 0 is the start of the batch
    note_numbers = np.flatnonzero(is_note) + 1

    start_total = recording.start_totals.get(device)
    pairing = _Pairing(recorded, columns, event_numbers, event_count=len(times))
    if recording.scans:
        first = recording.scans[0].storages.get(device, {})
        if device.startswith("cuda") and start_total is not None:
            pairing.round_if_it_fits(first, start_total)
        pairing.scan(first, 0)
    pairing.take_all(notes, note_numbers.tolist(), device)

    blocks, names, variables = pairing.result()
    layer_names = dict.fromkeys(["", *recording.layers])
    return Draft(
        recording=recording,
        timeline=timeline,
        variables=variables,
        device=device,
        times=np.sort(np.maximum(times, recording.start)),
        blocks=blocks,
        names=names,
        totals=_totals(recorded, columns, event_numbers, len(times), start_total),
        reserved=_reserved(recorded, columns, event_numbers, len(times)),
        failed_at=pairing.failed_at,
        layers={name: index for index, name in enumerate(layer_names)},
    )


def _totals(recorded: DeviceEvents, events: _EventColumns, numbers: Ints, count: int, start: int | None) -> Ints | None:
    """Returns the allocator's own count after each event, unless it has none or every block is known."""
    if events.total and events.total[0] is not None:
        start = events.total[0] - events.size[0]
    if start is None or recorded.initial is not None:
        return None
    return _carried_on(numbers, count, events.total, start)


def _reserved(recorded: DeviceEvents, events: _EventColumns, numbers: Ints, count: int) -> Ints | None:
    start = recorded.initial_reserved
    if start is None and events.reserved:
        start = events.reserved[0]
    if start is None:
        return None
    return _carried_on(numbers, count, events.reserved, start)


def _notes(recording: Recording, device: str, recorded: DeviceEvents) -> list[_Note]:
    notes: list[_Note] = []
    if not _reports_every_free(recorded):
        notes += [each for each in recording.freed_storages if each.device == device]
    if recorded.failure_time is not None:
        notes.append(_FailureTime(recorded.failure_time))
    return sorted([*notes, *recording.scans[1:]], key=attrgetter("time"))


def _reports_every_free(recorded: DeviceEvents) -> bool:
    if recorded.initial is not None:
        return True
    if not recorded.events:
        return False
    return Event(*recorded.events[0]).total is not None


class _Pairing:
    """A pairing follows which block is at each address.

    A block is known by the position of its allocation among the events. Those that a scan finds come after them.
    """

    def __init__(self, recorded: DeviceEvents, events: _EventColumns, numbers: Ints, event_count: int) -> None:
        self.failed_at: int | None = None
        self._is_exact = recorded.initial is not None
        self._frees_have_true_sizes = not self._is_exact and _reports_every_free(recorded)
        self._count = len(numbers)  # of the allocator's events
        self._end = event_count
        self._taken = 0  # how many of the allocator's events have been paired
        self._step = 1  # what the sizes of scanned storages are rounded to
        self._addresses = list(events.address)
        self._sizes = list(events.size)
        self._roundings = list(events.rounding)
        self._allocated_at: list[int] = numbers.tolist()
        self._freed_at = [event_count] * len(numbers)
        self._names: dict[int, list[StorageSlice]] = {}
        self._results: dict[int, str] = {}  # each with the variable that holds it, if any
        self._live: dict[int, int] = {}  # by address
        for address, (size, rounding) in (recorded.initial or {}).items():
            self._add(address, size, rounding, 0)

    def round_if_it_fits(self, storages: dict[int, list[StorageSlice]], total: int) -> None:
        """Rounds the scanned sizes from now on, if the total has room for that.

        The caching allocator rounds sizes, and cudaMallocAsync does not.
        """
        sizes = map(_size, storages.values())
        rounded_total = sum(size + -size % BLOCK_STEP for size in sizes)
        if rounded_total <= total:
            self._step = BLOCK_STEP

    def take_all(self, notes: list[_Note], numbers: list[int], device: str) -> None:
        """Goes through the allocator's events and the notes between them. ``numbers`` has the event of each note."""
        for position, (note, event) in enumerate(zip(notes, numbers, strict=True)):
            self._take_events(until=event - 1 - position)
            if type(note) is TensorScan:
                self.scan(note.storages.get(device, {}), event)
            elif type(note) is StorageFreed:
                self._free_scanned(note.address, event)
            else:
                self.failed_at = event
        self._take_events(until=self._count)

    def _take_events(self, until: int) -> None:
        live = self._live
        freed_at = self._freed_at
        taken = slice(self._taken, until)
        events = zip(self._addresses[taken], self._sizes[taken], self._allocated_at[taken], strict=True)
        for position, (address, size, event) in enumerate(events, self._taken):
            if address in live:
                freed_at[live.pop(address)] = event
            if size > 0:
                live[address] = position
        self._taken = until

    def _free_scanned(self, address: int, event: int) -> None:
        if self._live.get(address, -1) >= self._count:
            self._freed_at[self._live.pop(address)] = event

    def scan(self, storages: dict[int, list[StorageSlice]], event: int) -> None:
        live = self._live
        names = self._names
        for address, slices in storages.items():
            block = live.get(address)
            if block in names:
                if slices[0].category == INPUTS and _was_a_variable(names[block], slices):
                    names[block] = slices
                continue
            size = _size(slices)
            if block is None or size > self._sizes[block]:
                if self._is_exact:  # this storage is not the allocator's
                    continue
                if block is not None:  # its free was not recorded
                    self._freed_at[block] = event
                rounding = -size % self._step
                block = self._add(address, size + rounding, rounding, event)
            if slices[0].category == RESULT:
                self._results[block] = slices[0].tensor
            else:
                names[block] = slices

    def result(self) -> tuple[DraftBlocks, dict[int, list[StorageSlice]], dict[int, str]]:
        """Returns the blocks in the order of their allocation, and their names and variables by position."""
        sizes = as_ints(self._sizes)
        entries = self._entries(sizes)
        order = np.flatnonzero(entries.from_scan | (sizes > 0))  # the other entries are frees
        order = order[np.argsort(entries.allocated_at[order], kind="stable")]
        blocks = entries.select(order)

        position = np.empty(len(self._sizes), dtype=np.int64)
        position[order] = np.arange(len(order))
        named_positions = position[list(self._names)].tolist()
        named = sorted(zip(named_positions, self._names.values(), strict=True), key=itemgetter(0))
        variables = {at: self._results[order[at]] for at in np.flatnonzero(blocks.is_result).tolist()}
        return blocks, dict(named), variables

    def _entries(self, sizes: Ints) -> DraftBlocks:
        """Returns one entry for each of the allocator's events, and one for each block that a scan found."""
        allocated_at = as_ints(self._allocated_at)
        freed_at = as_ints(self._freed_at)
        from_scan = np.arange(len(sizes)) >= self._count
        is_result = np.zeros(len(sizes), dtype=bool)
        is_result[list(self._results)] = True
        change = np.zeros(self._end + 1, dtype=np.int64)  # of the total, by event
        change[allocated_at[~from_scan]] = sizes[~from_scan]
        if self._frees_have_true_sizes:
            sizes = np.maximum(sizes, -change[freed_at])
        return DraftBlocks.of(
            address=as_ints(self._addresses),
            size=sizes,
            rounding=as_ints(self._roundings),
            allocated_at=allocated_at,
            freed_at=freed_at,
            from_scan=from_scan,
            is_result=is_result,
            overwritten=change[freed_at] > 0,
        )

    def _add(self, address: int, size: int, rounding: int, event: int) -> int:
        block = len(self._sizes)
        self._live[address] = block
        self._addresses.append(address)
        self._sizes.append(size)
        self._roundings.append(rounding)
        self._allocated_at.append(event)
        self._freed_at.append(self._end)
        return block


def _was_a_variable(earlier: list[StorageSlice], later: list[StorageSlice]) -> bool:
    """Tells whether an input had a variable's name at first.

    A plain loop's batch is only a variable, until the model is called with it.
    """
    return earlier[0].category == RETAINED and later[0].size == _size(earlier)


def _size(slices: list[StorageSlice]) -> int:
    if len(slices) == 1:
        return slices[0].size
    return sum(each.size for each in slices)


def _carried_on(numbers: Ints, count: int, counter: Sequence[int | None], start: int) -> Ints:
    """Returns a counter's value after each event. An event that does not have the counter leaves it as it was."""
    values = np.full(count, -1, dtype=np.int64)
    values[0] = start
    values[numbers] = [-1 if each is None else each for each in counter]
    last_known = np.maximum.accumulate(np.arange(count) * (values >= 0))
    carried: Ints = values[last_known]
    return carried

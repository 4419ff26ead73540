"""The first pass: pairs one device's allocations with their frees, and with what the tensor scans found."""

from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from lightning_memviz.model.blocks import Ints
from lightning_memviz.model.events import RESULT, DeviceEvents, Event, Recording, Scan, StorageFreed, StorageSlice
from lightning_memviz.model.labels import INPUTS, RETAINED
from lightning_memviz.replay.allocator_history import BLOCK_STEP
from lightning_memviz.replay.draft import Draft, DraftBlocks
from lightning_memviz.replay.phases import PhaseTimeline


@dataclass(slots=True)
class _Failure:
    time: int


@dataclass(slots=True)
class _Block:
    address: int
    size: int
    rounding: int
    allocated_at: int
    freed_at: int
    from_scan: bool = False
    is_result: bool = False
    overwritten: bool = False
    slices: list[StorageSlice] | None = None


_Entry = Event | Scan | StorageFreed | _Failure


def pair(recording: Recording, timeline: PhaseTimeline, device: str) -> Draft:
    recorded = recording.devices.get(device) or DeviceEvents()
    entries = _in_order(recording, device, recorded)
    start_total = recording.start_totals.get(device)
    pairing = _Pairing(recorded, event_count=len(entries) + 1)
    if recording.scans:
        first = recording.scans[0].storages.get(device, {})
        if device.startswith("cuda") and start_total is not None:
            pairing.round_if_it_fits(first, start_total)
        pairing.scan(first, 0)

    failed_at = None
    for event, entry in enumerate(entries, 1):
        if type(entry) is Event:
            pairing.allocate_or_free(entry, event)
        elif type(entry) is Scan:
            pairing.scan(entry.storages.get(device, {}), event)
        elif type(entry) is StorageFreed:
            pairing.free_scanned(entry.address, event)
        else:
            failed_at = event

    blocks = pairing.blocks
    columns = ("address", "size", "rounding", "allocated_at", "freed_at", "from_scan", "is_result", "overwritten")
    return Draft(
        recording=recording,
        timeline=timeline,
        device=device,
        times=np.maximum([recording.start, *(entry.time for entry in entries)], recording.start),
        blocks=DraftBlocks.of(**{name: list(map(attrgetter(name), blocks)) for name in columns}),
        names={position: block.slices for position, block in enumerate(blocks) if block.slices},
        totals=None if recorded.initial is not None else _totals(entries, start_total),
        reserved=_reserved(entries, recorded.initial_reserved),
        failed_at=failed_at,
        layers={name: index for index, name in enumerate(dict.fromkeys(["", *recording.layers]))},
    )


def _in_order(recording: Recording, device: str, recorded: DeviceEvents) -> list[_Entry]:
    entries: list[_Entry] = [*recorded.events]
    if not _reports_every_free(recorded):
        entries += [each for each in recording.freed_storages if each.device == device]
    if recorded.failure_time is not None:
        entries.append(_Failure(recorded.failure_time))
    return sorted([*entries, *recording.scans[1:]], key=attrgetter("time"))


def _reports_every_free(recorded: DeviceEvents) -> bool:
    return recorded.initial is not None or bool(recorded.events and recorded.events[0].total is not None)


class _Pairing:
    def __init__(self, recorded: DeviceEvents, event_count: int) -> None:
        self._is_exact = recorded.initial is not None
        self._frees_have_true_sizes = not self._is_exact and _reports_every_free(recorded)
        self._end = event_count
        self._step = 1  # what the sizes of scanned storages are rounded to
        initial = (recorded.initial or {}).items()
        self.blocks = [_Block(address, *block, 0, event_count, from_scan=True) for address, block in initial]
        self._live = {block.address: block for block in self.blocks}

    def round_if_it_fits(self, storages: dict[int, list[StorageSlice]], total: int) -> None:
        """The caching allocator rounds sizes, and cudaMallocAsync does not."""
        if sum(_size(slices) + -_size(slices) % BLOCK_STEP for slices in storages.values()) <= total:
            self._step = BLOCK_STEP

    def allocate_or_free(self, entry: Event, event: int) -> None:
        if block := self._live.pop(entry.address, None):
            block.freed_at, block.overwritten = event, entry.size > 0
            if self._frees_have_true_sizes:
                block.size = max(block.size, -entry.size)
        if entry.size > 0:
            block = self._live[entry.address] = _Block(entry.address, entry.size, entry.rounding, event, self._end)
            self.blocks.append(block)

    def free_scanned(self, address: int, event: int) -> None:
        if (block := self._live.get(address)) and block.from_scan:
            block.freed_at = event
            del self._live[address]

    def scan(self, storages: dict[int, list[StorageSlice]], event: int) -> None:
        for address, slices in storages.items():
            block = self._live.get(address)
            if block and block.slices:
                if _is_now_the_batch(block.slices, slices):
                    block.slices = slices
                continue
            size = _size(slices)
            if not block or size > block.size:
                if self._is_exact:  # this storage is not the allocator's
                    continue
                if block:  # its free was not recorded
                    block.freed_at = event
                rounding = -size % self._step
                block = self._live[address] = _Block(address, size + rounding, rounding, event, self._end, True)
                self.blocks.append(block)
            if slices[0].category == RESULT:
                block.is_result = True
            else:
                block.slices = slices


def _is_now_the_batch(earlier: list[StorageSlice], later: list[StorageSlice]) -> bool:
    """A plain loop's batch is only a variable, until the model is called with it."""
    return earlier[0].category == RETAINED and later[0].category == INPUTS and later[0].size == _size(earlier)


def _size(slices: list[StorageSlice]) -> int:
    return slices[0].size if len(slices) == 1 else sum(each.size for each in slices)


def _totals(entries: list[_Entry], counted_at_start: int | None) -> Ints | None:
    first = next((entry for entry in entries if type(entry) is Event), None)
    start = first.total - first.size if first and first.total is not None else counted_at_start
    return None if start is None else _carried_on(start, entries, "total")


def _reserved(entries: list[_Entry], start: int | None) -> Ints | None:
    if start is None:
        start = next((entry.reserved for entry in entries if type(entry) is Event), None)
    return None if start is None else _carried_on(start, entries, "reserved")


def _carried_on(value: int, entries: list[_Entry], counter: str) -> Ints:
    """A counter after each event. An entry that does not have it leaves it as it was."""
    values = [value]
    for entry in entries:
        reported = getattr(entry, counter, None)
        values.append(value := value if reported is None else reported)
    return np.array(values, dtype=np.int64)

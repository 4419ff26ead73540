"""Turns the history in a snapshot of torch's CUDA allocator into events with exact block sizes.

A snapshot has the allocator's last state and the entries that led to it. An entry has only the size that was asked
for. The block's own size depends on its neighbours, so the entries are undone one by one, from the last to the first.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Container
from itertools import chain
from typing import Any

import numpy as np

from lightning_memviz.model.events import DeviceEvents, LiveBlock
from lightning_memviz.model.units import MIB

Snapshot = dict[str, Any]

BLOCK_STEP = 512  # every block's size is a multiple of this
LARGEST_SMALL_BLOCK = MIB  # also the largest remainder that is not split off a large block
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


def has_expandable_segments(snapshot: Snapshot) -> bool:
    return bool(snapshot.get("allocator_settings", {}).get("expandable_segments"))


def is_private(segment: dict[str, Any]) -> bool:
    """Tells whether a segment belongs to the pool of a CUDA graph or to a ``MemPool``."""
    return any(segment.get("segment_pool_id", ()))


def block_sizes(segments: list[dict[str, Any]]) -> dict[int, int]:
    sizes = {}
    for segment in segments:
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                sizes[block["address"]] = block["size"]
    return sizes


def private_pools(snapshot: Snapshot) -> list[set[int]]:
    """Returns the addresses of each private pool's segments, with those that it has given back."""
    pools: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for segment in filter(is_private, snapshot["segments"]):
        pools[tuple(segment["segment_pool_id"])].add(segment["address"])
    for entry in chain(*snapshot["device_traces"]):
        if entry["action"] == "segment_free" and any(entry.get("pool_id", ())):
            pools[tuple(entry["pool_id"])].add(entry["addr"])
    return list(pools.values())


def read_devices(
    snapshot: Snapshot, since_us: int = 0, sizes: dict[int, int] | None = None, unsplit: Container[int] = ()
) -> dict[str, DeviceEvents]:
    """Returns the events of each device that is in use, from that time on.

    Args:
        sizes: The ``block_sizes`` at that time. Without them, a large block that is older than the history and is
            freed within it can come out up to 1 MiB too small.
        unsplit: The segments of pools with ``no_split``, where a block takes its whole segment. No snapshot says which.
    """
    found = {}
    for index, entries in enumerate(snapshot["device_traces"]):
        if since_us:
            entries = [entry for entry in entries if entry["time_us"] >= since_us]
        segments = [segment for segment in snapshot["segments"] if segment["device"] == index]
        heap = _Heap(segments, snapshot.get("allocator_settings", {}), unsplit)
        recorded = _undo(entries, heap, sizes or {})
        recorded.expandable_segments = has_expandable_segments(snapshot)
        recorded.private_pool_bytes = sum(each["total_size"] for each in segments if is_private(each))
        if recorded.events or recorded.initial or recorded.failure_time is not None:
            found[f"cuda:{index}"] = recorded
    return found


def entry_times(entries: list[dict[str, Any]]) -> list[int]:
    """Returns the time of each entry in nanoseconds. The times never fall.

    In an old snapshot an entry has no time, and its position stands in.
    """
    microseconds = np.array([entry.get("time_us", position) for position, entry in enumerate(entries)], dtype=np.int64)
    times: list[int] = (1000 * np.maximum.accumulate(microseconds) + 500).tolist()  # the middle of each microsecond
    return times


class _Heap:
    """A heap knows where the blocks of one device lie, and the allocator's rules for the size of a block."""

    def __init__(self, segments: list[dict[str, Any]], settings: dict[str, Any], unsplit: Container[int]) -> None:
        self._unsplit = unsplit
        self._max_split_size = settings.get("max_split_size", -1)
        self._divisions = settings.get("roundup_power2_divisions", {})
        self._rounds_by_divisions = any(count > 1 for count in self._divisions.values())
        self._always_splits = bool(settings.get("expandable_segments"))
        self._segment_ends: dict[int, int] = {}  # of those that cannot expand, by their start
        self._starts: list[int] = []  # of those segments, in order
        self._occupied: list[int] = []  # the addresses of large blocks, in order
        self.reserved = sum(segment["total_size"] for segment in segments)
        self.final: dict[int, LiveBlock] = {}  # the blocks that tensors hold in the last state
        for segment in segments:
            address = segment["address"]
            if not segment.get("is_expandable"):
                self.add_segment(address, segment["total_size"])
            for block in segment["blocks"]:
                address = block.get("address", address)
                if block["state"] != "inactive" and block["requested_size"] > LARGEST_SMALL_BLOCK:
                    self.occupy(address)
                if block["state"] == "active_allocated":
                    self.final[address] = LiveBlock(block["size"], block["size"] - block["requested_size"])
                address += block["size"]

    def add_segment(self, address: int, size: int) -> None:
        self._segment_ends[address] = address + size
        insort(self._starts, address)

    def remove_segment(self, address: int) -> None:
        _discard(self._starts, address)

    def occupy(self, address: int) -> None:
        """Notes a large block. Only large blocks are followed. Small ones lie in segments of their own."""
        insort(self._occupied, address)

    def vacate(self, address: int) -> None:
        _discard(self._occupied, address)

    def block_size(self, address: int, requested: int) -> int:
        """Returns the size of a request's block.

        A large block also takes the free space after it, unless that is worth splitting off.
        """
        if address in self._unsplit and address in self._segment_ends:
            return self._segment_ends[address] - address
        size = requested + -requested % BLOCK_STEP
        if self._rounds_by_divisions:
            size = self._rounded_by_divisions(requested)
        if size <= LARGEST_SMALL_BLOCK or self._always_splits:
            return size
        segment = bisect_right(self._starts, address)
        end = 0
        if segment:
            end = self._segment_ends[self._starts[segment - 1]]
        following = bisect_right(self._occupied, address)
        if following < len(self._occupied):
            end = min(end, self._occupied[following])
        gap = max(end - address - size, 0)
        is_too_large_to_split = 0 <= self._max_split_size <= size
        if gap <= LARGEST_SMALL_BLOCK or is_too_large_to_split:
            return size + gap
        return size

    def _rounded_by_divisions(self, size: int) -> int:
        power_of_two = 1 << max(size.bit_length() - 1, 0)
        last_interval = max(map(int, self._divisions))
        interval = min(max(power_of_two // MIB, 1), last_interval)
        divisions: int = self._divisions.get(str(interval), 0)
        step = BLOCK_STEP
        if divisions > 1 and size > BLOCK_STEP * divisions:
            step = power_of_two // divisions
        return size + -size % step


def _undo(entries: list[dict[str, Any]], heap: _Heap, first_sizes: dict[int, int]) -> DeviceEvents:
    """Goes through the entries backwards, which leaves the heap in its first state."""
    # A freed block stops counting at `free_requested`, but keeps its address until other streams are done with it.
    freeing = "free_completed"
    if any(each["action"] == "free_requested" for each in entries):
        freeing = "free_requested"
    found = DeviceEvents(peak_reserved=heap.reserved)
    add = found.events.append
    freed: dict[int, int] = {}  # the requested size of each block whose free has been undone
    for time, entry in zip(reversed(entry_times(entries)), reversed(entries), strict=True):
        action = entry["action"]
        requested = entry["size"]
        address = entry.get("addr", 0)
        is_large = requested > LARGEST_SMALL_BLOCK
        if action == "alloc":
            was_freed = freed.pop(address, None) is not None
            if not was_freed and address in heap.final:
                size = heap.final.pop(address).size
            else:
                size = heap.block_size(address, requested)
            add((time, address, size, size - requested, heap.reserved, None))
            if is_large:
                heap.vacate(address)
        elif action == freeing:
            add((time, address, -requested, 0, heap.reserved, None))
            freed[address] = requested
        elif action in _RESERVING:
            heap.reserved = max(heap.reserved - _RESERVING[action] * requested, 0)
            found.peak_reserved = max(found.peak_reserved or 0, heap.reserved)
            if action == "segment_alloc":
                heap.remove_segment(address)
            elif action == "segment_free":
                heap.add_segment(address, requested)
        elif action == "oom" and found.failure_time is None:
            found.failure_time = time
        if is_large and action == "free_completed":
            heap.occupy(address)

    found.events.reverse()
    found.initial = heap.final
    found.initial_reserved = heap.reserved
    for address, requested in freed.items():
        size = first_sizes.get(address) or heap.block_size(address, requested)
        found.initial[address] = LiveBlock(size, size - requested)
    return found


def _discard(addresses: list[int], address: int) -> None:
    position = bisect_right(addresses, address) - 1
    if position >= 0 and addresses[position] == address:
        del addresses[position]

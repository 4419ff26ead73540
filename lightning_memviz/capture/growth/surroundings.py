"""Measures memory that no tensor of the batch shows: batches that wait on the host, and the allocator's cache."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable

import psutil
import torch

from lightning_memviz.capture.torch_private.allocator import current_segments
from lightning_memviz.model.capture import Cache


def queued_bytes(workers: Iterable[int]) -> int:
    """Returns the bytes of the batches that wait for this process.

    A worker keeps the shared memory of each batch open until this process has taken it. Only Linux shows that.
    """
    theirs: dict[int, int] = {}
    for worker in workers:
        theirs.update(_shared_memory_of(worker))
    if not theirs:
        return 0
    taken = _shared_memory_of(os.getpid())
    return sum(size for inode, size in theirs.items() if inode not in taken)


def _shared_memory_of(process: int) -> dict[int, int]:
    found = {}
    with contextlib.suppress(OSError):  # the process has ended
        for entry in list(os.scandir(f"/proc/{process}/fd")):
            with contextlib.suppress(OSError):  # it has just closed this one
                if os.readlink(entry).startswith("/dev/shm/torch_"):
                    status = entry.stat()
                    found[status.st_ino] = status.st_size
    return found


def pinned_bytes(device: torch.device) -> int:
    """Returns all that torch has pinned, in use or cached. torch tells that from 2.7 on."""
    if device.type != "cuda" or not hasattr(torch.cuda, "host_memory_stats"):
        return 0
    stats = torch.cuda.host_memory_stats()
    return int(max(stats.get(f"{name}_bytes.current", 0) for name in ("allocated", "reserved")))


def host_bytes() -> int:
    return int(psutil.virtual_memory().total)


def cache_of(device: torch.device) -> Cache:
    reserved: Counter[int] = Counter()  # by stream
    in_use: Counter[int] = Counter()
    for segment in current_segments():
        if segment["device"] == (device.index or 0):
            reserved[segment["stream"]] += segment["total_size"]
            in_use[segment["stream"]] += segment["allocated_size"]
    on_idle_streams = sum(size for stream, size in reserved.items() if not in_use[stream])
    return Cache(reserved.total(), len(reserved), on_idle_streams)

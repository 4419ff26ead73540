"""Stops a plan before it exhausts the memory of this machine, or of its container."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.units import MIB, format_size

_RESERVE = 384 * MIB  # more than a script can fill between two checks
# For each version of control groups: its folder, and the names of the limit, the use, and the part that is only cached.
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


class HostIsFull(MemvizError):
    pass


def check(processes: Callable[[], list[psutil.Process]], root: Path = Path("/")) -> None:
    """``processes`` gives those of the plan."""
    left = min(_bytes_left(root))
    if left >= _RESERVE:
        return
    held = 0
    for process in processes():
        with contextlib.suppress(psutil.Error):
            held += process.memory_full_info().pss
    raise HostIsFull(
        f"the plan was stopped, because this machine has only {format_size(max(left, 0))} of memory left. "
        f"The script held {format_size(held)}. Plan it on a larger machine, or with less data or fewer workers"
    )


def _bytes_left(root: Path) -> Iterator[int]:
    yield _figures(root / "proc/meminfo")["MemAvailable:"] * 1024
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROL_GROUPS:
            top, *names = _CONTROL_GROUPS[controller]
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # it is not visible here, or its limit is "max"
                    yield _left_in_a_group(root / top / each, *names)


def _left_in_a_group(group: Path, limit: str, use: str, cached: str) -> int:
    left = int((group / limit).read_text()) - int((group / use).read_text())
    parts = _figures(group / "memory.stat")
    shared = parts.get("shmem", 0)  # it counts as cached, but the kernel cannot drop it
    return left + parts.get(cached, 0) - shared


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}

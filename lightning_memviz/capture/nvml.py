"""Asks NVIDIA's management library how much of a GPU other processes hold. It comes with the driver."""

import ctypes
import functools
import os

import torch

from lightning_memviz.model.counters import DeviceCounters
from lightning_memviz.model.units import MIB

_MAX_PROCESSES = 256  # on one GPU. NVML fills a list of a fixed length, and fails if there are more.
_NOT_AVAILABLE = 2**64 - 1  # in place of a size, as on Windows
_DRIVERS_OWN = 64 * MIB  # the driver holds a few MiB that it counts for no process


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def neighbour_bytes(device: torch.device, counters: DeviceCounters) -> int | None:
    """Returns None where that cannot be told: a container shows NVML other process ids than ours, or none."""
    if device.type != "cuda" or counters.used is None or counters.reserved is None:
        return None
    sizes = _sizes_by_process(device)
    own = sizes.get(os.getpid())
    if own is None and len(sizes) == 1:  # this process has a context, so it is that one
        (own,) = sizes.values()
    if own is None or own < counters.reserved:
        return None
    others = counters.used - own  # which includes those that a container hides
    if others <= _DRIVERS_OWN:
        return 0
    return others


def _sizes_by_process(device: torch.device) -> dict[int, int]:
    library = _library()
    if not library:
        return {}
    name = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
    handle = ctypes.c_void_p()
    count = ctypes.c_uint(_MAX_PROCESSES)
    processes = (_Process * _MAX_PROCESSES)()
    if library.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)):
        return {}
    if library.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), processes):
        return {}
    return {each.pid: each.bytes for each in processes[: count.value] if each.bytes != _NOT_AVAILABLE}


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if not hasattr(library, "nvmlDeviceGetComputeRunningProcesses_v3") or library.nvmlInit_v2():
        return None
    return library

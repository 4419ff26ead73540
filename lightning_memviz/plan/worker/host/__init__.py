"""Keeps large weights on the CPU from costing memory or time, and counts what they would cost the real job."""

import os
import weakref
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_memviz import patching
from lightning_memviz.model.plan import HostMemory
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan.worker.host.deferral import REAL_BYTES, Deferral
from lightning_memviz.plan.worker.torch_private.loaders import leaves_of

LOADS = [Target(module, "load", "keep a checkpoint on the disk") for module in ("torch", "torch.serialization")]
# These read a tensor's memory without an operator.
READS = [Target("torch", f"Tensor.{name}", "compute a tensor once it is read") for name in ("numpy", "tolist")]
READS.append(Target("torch", "Tensor.__dlpack__", "compute a tensor once it is read"))


class Host:
    """Making one puts it in place for the life of the process."""

    def __init__(self) -> None:
        self.deferral = Deferral(self.take_a_sample)
        self._mapped_bytes = 0  # of checkpoints that the real job would have read into memory
        self._peak = self._own_peak = 0
        for target in READS:
            patching.wrap(target, self._read)
        for target in LOADS:
            patching.wrap(target, self._load)

    def take_a_sample(self) -> None:
        status = _status()
        spared = self.deferral.deferred_bytes + self._mapped_bytes
        own = status["RssAnon"] + status["RssShmem"]
        self._peak = max(self._peak, own + spared, status["VmHWM"] - status["RssFile"])
        self._own_peak = max(self._own_peak, own)

    def of_a_node(self, ranks: int, loads_weights_once: bool) -> HostMemory:
        self.take_a_sample()
        of_another_rank = self._peak
        if loads_weights_once:
            of_another_rank = self._own_peak
        return HostMemory(self._peak, ranks, self._peak + (ranks - 1) * of_another_rank)

    def _read(self, read: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        self.deferral.compute(tensor)
        return read(tensor, *args, **kwargs)

    def _load(self, load: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_a_path = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if kwargs.get("mmap") or not is_a_path or os.path.getsize(f) <= REAL_BYTES or not zipfile.is_zipfile(f):
            return load(f, *args, **kwargs)
        loaded = load(os.fspath(f), *args, **{**kwargs, "mmap": True})
        on_the_host = [each for each in leaves_of(loaded) if type(each) is Tensor and each.is_cpu]
        for storage in {each.untyped_storage() for each in on_the_host if each.layout == torch.strided}:
            self._count_as_read(storage.nbytes())
            weakref.finalize(storage, self._count_as_read, -storage.nbytes())
        self.take_a_sample()
        return loaded

    def _count_as_read(self, size: int) -> None:
        self._mapped_bytes += size


def _status() -> dict[str, int]:
    """Returns the kernel's figures for this process, in bytes."""
    rows = map(str.split, Path("/proc/self/status").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}

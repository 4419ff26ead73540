"""Event sources: each records the allocations and frees of one kind of device."""

import torch

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.sources.base import EventSource, NotRecorded
from lightning_memviz.capture.sources.cpu_profiler import CpuProfiler
from lightning_memviz.capture.sources.cuda_history import CudaHistory
from lightning_memviz.model.labels import HOST


def source_for(adapter: TrainingAdapter, calls: CallTracer) -> EventSource:
    """Raises ``NotRecorded`` where the job's device has no source that can be used."""
    device: torch.device = adapter.device
    if device.type == "cuda":  # ROCm too
        return CudaHistory(device, calls)
    if device.type != HOST:
        raise NotRecorded(f"the allocator of {device} reports no events")
    if rival := adapter.other_profiler():
        raise NotRecorded(f"{rival} was in use, and torch allows one profiler at a time")
    return CpuProfiler()

"""An event source records the allocations and frees of one kind of device."""

import torch

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.sources.base import EventSource, NotRecorded
from lightning_memviz.capture.sources.cpu_profiler import CpuProfiler
from lightning_memviz.capture.sources.cuda_history import CudaHistory
from lightning_memviz.model.gaps import Obstacle
from lightning_memviz.model.labels import HOST


def source_for(adapter: TrainingAdapter, calls: CallTracer) -> EventSource:
    """Raises ``NotRecorded`` where the job's device has no source that can be used."""
    device: torch.device = adapter.device
    if device.type == "cuda":  # ROCm too
        return CudaHistory(device, calls)
    if device.type != HOST:
        raise NotRecorded(Obstacle.NO_EVENTS, str(device))
    if rival := adapter.other_profiler():
        raise NotRecorded(Obstacle.OTHER_PROFILER, rival)
    return CpuProfiler()

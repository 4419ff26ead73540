"""The monitor samples the counters between batches, for the history of the whole run."""

import time

import torch

from lightning_memviz.capture import counters
from lightning_memviz.model.capture import Capture, Sample
from lightning_memviz.model.retention import thin_history


class Monitor:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._host = counters.HostCounters()

    def sample(self, device: torch.device, stage: str, step: int, batches: int) -> None:
        on_device = counters.read_device(device)
        workers = self._host.workers()
        sample = Sample(
            stage=stage,
            step=step,
            batch=batches,
            seconds=round(time.time() - self._capture.started, 3),
            allocated_bytes=on_device.allocated,
            reserved_bytes=on_device.reserved,
            max_allocated_bytes=on_device.max_allocated,
            device_used_bytes=on_device.used,
            host_rss_bytes=self._host.own() + self._host.last_workers,
            worker_bytes=workers,
        )
        self._capture.history.append(sample)
        self._capture.history = thin_history(self._capture.history)

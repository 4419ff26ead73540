"""Follows the allocator's own peak counter, which also knows of the batches that were not traced."""

from collections.abc import Callable

import torch

from lightning_memviz.capture import counters
from lightning_memviz.model.run import Capture, CounterPeak


class PeakCounter:
    """The counter is read after every batch, so a user who resets it between batches hides nothing.

    A value counts only once the counter has changed. Until then it may be a peak from before the run.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.shows_the_runs_peak = False
        self._last: int | None = None

    def start(self, device: torch.device) -> None:
        self._last, self.shows_the_runs_peak = counters.max_allocated(device), False

    def read(self, device: torch.device, when: Callable[[], str]) -> int | None:
        """The new peak of the run, if it has risen since the last reading. ``when`` describes that interval."""
        value = counters.max_allocated(device)
        if value is None or value == self._last:
            return None
        self._last, self.shows_the_runs_peak = value, True
        if self._capture.counter_peak and value <= self._capture.counter_peak.size:
            return None
        self._capture.counter_peak = CounterPeak(value, when())
        return value

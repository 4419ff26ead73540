"""Chooses when to scan for growth, so that the scans take a small share of the run."""

import time
from collections import Counter
from collections.abc import Callable

from lightning_memviz.capture import counters
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.findings.leaks.growth import Growth, Observation
from lightning_memviz.findings.leaks.holders import find_holders
from lightning_memviz.model.labels import HOST, SANITY_CHECK
from lightning_memviz.model.run import Capture, Finding
from lightning_memviz.model.units import MIB
from lightning_memviz.model.view import TableView

SCAN_EVERY = 12  # a scan is considered after this many batches
EARLY_BATCHES = (12, 24, 48, 72, 96)  # after these batches of each stage, a scan is never put off
EARLY_EPOCH_EDGES = 12
TIME_SHARE = 0.001  # of the run, for later scans
TIME_SHARE_WHILE_GROWING = 0.03
GROWING_BYTES = 4 * MIB
GROWTH_CHECK_SECONDS = 0.25  # between two checks of whether memory is growing
_CODES = ("leak", "host_growth")


class LeakDetector:
    """Keeps the capture's findings up to date.

    Args:
        batches: The run's count of finished batches, by stage.
        on_new: Gets each finding the first time that it is made.
    """

    def __init__(self, capture: Capture, batches: Counter[str], on_new: Callable[[Finding], None]) -> None:
        self._capture, self._batches, self._on_new = capture, batches, on_new
        self._host = counters.HostCounters()
        self._growth = Growth(capture.rank)
        self._reported: set[tuple[str, str]] = set()
        self._epoch_edges = 0
        self._last_scanned_batch = self._last_seen_trace = -1
        self._last_scan_time = self._scan_seconds = self._last_check_time = 0.0
        self._most_in_use = self._host_peak = 0

    def after_batch(self, adapter: TrainingAdapter, count: int) -> None:
        """Call it after every batch, with the number of batches that its stage has had."""
        if not count % SCAN_EVERY and (count in EARLY_BATCHES or self._can_afford_a_scan(adapter)):
            self.scan(adapter)

    def at_epoch_edge(self, adapter: TrainingAdapter, ended_stage: str | None) -> None:
        if self._last_scanned_batch != self._batches.total():
            self._epoch_edges += 1
            if self._epoch_edges > EARLY_EPOCH_EDGES and not self._can_afford_a_scan(adapter):
                return
            self._observe(adapter)
        if ended_stage:
            self._growth.end_epoch(_merged(ended_stage))
            self._update_findings()

    def scan(self, adapter: TrainingAdapter) -> None:
        if self._last_scanned_batch != self._batches.total():
            self._observe(adapter)
            self._update_findings()

    def _can_afford_a_scan(self, adapter: TrainingAdapter) -> bool:
        now = time.perf_counter()
        waited = now - self._last_scan_time
        if waited * TIME_SHARE >= self._scan_seconds:
            return True
        if waited * TIME_SHARE_WHILE_GROWING < self._scan_seconds or now < self._last_check_time + GROWTH_CHECK_SECONDS:
            return False
        self._last_check_time = now
        if any(finding.code in _CODES for finding in self._capture.findings):
            return False  # the growth has its explanation
        return self._growth.has_suspect() or self._in_use(adapter) > self._most_in_use + GROWING_BYTES

    def _in_use(self, adapter: TrainingAdapter) -> int:
        return self._host.own() + (counters.allocated(adapter.device) or 0)

    def _observe(self, adapter: TrainingAdapter) -> None:
        started = time.perf_counter()
        batches: dict[str, int] = {}
        for stage, count in self._batches.items():
            batches[_merged(stage)] = batches.get(_merged(stage), 0) + count
        self._growth.add(Observation(batches, set(), find_holders(adapter), self._host.own() + self._host.workers()))
        self._last_scanned_batch = self._batches.total()
        self._most_in_use = max(self._most_in_use, self._in_use(adapter))
        self._last_scan_time = time.perf_counter()
        self._scan_seconds = self._last_scan_time - started

    def _update_findings(self) -> None:
        for trace in self._capture.traces:
            if trace.index > self._last_seen_trace:
                peaks = (int(TableView(table).totals.max()) for table in trace.tables if table.device == HOST)
                self._host_peak, self._last_seen_trace = max([self._host_peak, *peaks]), trace.index
        found = self._growth.findings(self._host_peak)
        self._capture.findings = [each for each in self._capture.findings if each.code not in _CODES] + found
        for finding in found:
            if (finding.code, finding.location) not in self._reported:
                self._reported.add((finding.code, finding.location))
                self._on_new(finding)


def _merged(stage: str) -> str:
    return "validate" if stage == SANITY_CHECK else stage

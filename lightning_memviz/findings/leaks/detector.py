"""Chooses when to scan for growth, so that scans take a small share of the run."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_memviz.capture import counters
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.scan import walker
from lightning_memviz.capture.scan.scanner import storages_in
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.findings.leaks import leak
from lightning_memviz.findings.leaks.hidden import find_buffers
from lightning_memviz.findings.leaks.holders import bytes_on, find_holders
from lightning_memviz.findings.leaks.scans import Scan
from lightning_memviz.findings.leaks.searches import Searches
from lightning_memviz.findings.leaks.verdicts import Verdicts
from lightning_memviz.model.labels import ALARMS, HOST, SANITY_CHECK
from lightning_memviz.model.run import Capture, Finding
from lightning_memviz.model.units import MIB

SCAN_EVERY = 12  # a scan is considered after this many batches
EARLY_BATCHES = (12, 24, 48, 72, 96)  # after these batches of each stage, a scan is never put off
EARLY_EPOCH_EDGES = 12
TIME_SHARE = 0.001  # of the run, for later scans
TIME_SHARE_WHILE_GROWING = 0.03
GROWING_BYTES = 4 * MIB
GROWTH_CHECK_SECONDS = 0.25  # between two checks of whether memory is growing
AWAITED_BATCHES = 1000  # a verdict waits for the end of an epoch that is no further away


class LeakDetector:
    """Keeps the capture's findings up to date.

    Args:
        batches: The run's count of finished batches, by stage.
        on_new: Gets each alarm the first time that it is raised.
    """

    def __init__(
        self,
        capture: Capture,
        batches: Counter[str],
        on_new: Callable[[Finding], None],
        is_first_graph_alive: Callable[[], bool],
    ) -> None:
        self._capture, self._batches, self._on_new = capture, batches, on_new
        self._host = counters.HostCounters()
        self._verdicts = Verdicts(capture)
        self._searches = Searches(self._verdicts, is_first_graph_alive)
        self._scans = self._verdicts.scans.all
        self._reported: set[tuple[str, str]] = set()
        self._epoch_starts: dict[str, Scan] = {}  # by stage, if there was a scan at the start of its running epoch
        self._item_sizes: dict[str, float] = {}
        self._awaited: set[str] = set()
        self._epoch_edges = self._batch_elements = self._most_in_use = 0
        self._hooks_have_run = self._awaits_a_trace = False
        self._last_scan_time = self._scan_seconds = self._last_check_time = 0.0
        walker.forget_earlier_runs()

    def take_stage_to_trace(self) -> str | None:
        stage, self._verdicts.stage_to_trace = self._verdicts.stage_to_trace, None
        self._awaits_a_trace |= stage is not None
        return stage

    def before_batch(self, adapter: TrainingAdapter, stage: str, batch: Any) -> None:
        if not self._scans:
            self._observe(adapter, batch)
        if (stage := _merged(stage)) not in self._epoch_starts:
            self._epoch_starts[stage] = self._scans[-1]

    def after_batch(self, adapter: TrainingAdapter, stage: str, batch_idx: int | None, in_flight: Any) -> None:
        """``in_flight`` is the batch and the step's results."""
        count = self._batches[stage]
        if not count % SCAN_EVERY and (count in EARLY_BATCHES or self._can_afford_a_scan(adapter)):
            self._observe(adapter, in_flight)
            left = None if batch_idx is None else adapter.batches_left(batch_idx, has_ended=True)
            self._judge(adapter, _merged(stage), left)
        elif self._awaits_a_trace or self._batches.total() == 1:  # a leftover counts by its share of the first peak
            self._awaits_a_trace = False
            self._update(adapter)

    def at_epoch_end(self, adapter: TrainingAdapter, stage: str) -> None:
        """Before the user's hooks, which may empty what has piled up."""
        if self._scans and self._observe_at_edge(adapter):
            self._scans[-1].ends |= {stage} - {SANITY_CHECK}
            self._judge(adapter, _merged(stage), 0)
            self._hooks_have_run = self._verdicts.has_piles
        self._epoch_starts.pop(_merged(stage), None)

    def at_epoch_edge(self, adapter: TrainingAdapter) -> None:
        """Before an epoch, or after the hooks at its end."""
        if self._scans and self._is_stale and self._observe_at_edge(adapter):
            self._update(adapter)

    def at_the_end(self, adapter: TrainingAdapter) -> None:
        if self._scans:
            self._awaited.clear()
            if self._is_stale:
                self._observe(adapter)
            self._update(adapter)

    @property
    def _is_stale(self) -> bool:
        return self._hooks_have_run or self._scans[-1].count != self._batches.total()

    def _observe_at_edge(self, adapter: TrainingAdapter) -> bool:
        if self._is_stale:
            self._epoch_edges += not self._hooks_have_run
            if self._epoch_edges > EARLY_EPOCH_EDGES and not self._can_afford_a_scan(adapter):
                return False
            self._observe(adapter)
        return True

    def _can_afford_a_scan(self, adapter: TrainingAdapter) -> bool:
        now = time.perf_counter()
        waited = now - self._last_scan_time
        if waited * TIME_SHARE >= self._scan_seconds:
            return True
        if waited * TIME_SHARE_WHILE_GROWING < self._scan_seconds or now < self._last_check_time + GROWTH_CHECK_SECONDS:
            return False
        self._last_check_time = now
        if any(finding.code in ALARMS for finding in self._capture.findings):
            return False  # the growth has its explanation
        return leak.has_suspect(self._verdicts.scans) or self._in_use(adapter) > self._most_in_use + GROWING_BYTES

    def _in_use(self, adapter: TrainingAdapter) -> int:
        return self._host.own_parts().anonymous + (counters.allocated(adapter.device) or 0)

    def _observe(self, adapter: TrainingAdapter, in_flight: Any = None) -> None:
        started, batches = time.perf_counter(), Counter[str]()
        for stage, count in self._batches.items():
            batches[_merged(stage)] += count
        holdings, storages, long_graphs = find_holders(adapter, self._item_sizes)
        known = [storages, storages_in(in_flight)]
        self._batch_elements = BatchShapes.of(in_flight).elements or self._batch_elements
        device = counters.read_device(adapter.device)
        scan = Scan(
            dict(batches),
            holdings,
            started,
            self._batch_elements,
            self._host.own_parts(),
            self._host.parts_of_workers(),
            bytes_on(HOST, storages),
            device,
            max((device.allocated or 0) - bytes_on(str(adapter.device), *known), 0),
            long_graphs,
        )
        self._verdicts.scans.add(scan)
        if len(self._scans) == 1:
            self._searches.at_the_start(adapter, scan, known)
        else:
            self._searches.if_memory_grows(adapter, scan, known)
        self._hooks_have_run = False
        self._most_in_use = max(self._most_in_use, self._in_use(adapter))
        self._last_scan_time = time.perf_counter()
        self._scan_seconds = self._last_scan_time - started

    def _judge(self, adapter: TrainingAdapter, stage: str, batches_left: int | None) -> None:
        is_near = batches_left is not None and batches_left <= AWAITED_BATCHES
        self._awaited.discard(stage)
        self._awaited.update([stage] if is_near and adapter.has_another_epoch(batches_left or 0) else [])
        if stage in self._epoch_starts:
            self._verdicts.note_piles(stage, self._epoch_starts[stage], batches_left)
        self._update(adapter)

    def _update(self, adapter: TrainingAdapter) -> None:
        for finding in self._verdicts.update(self._awaited, partial(find_buffers, adapter)):
            key = finding.code, finding.location
            if key not in self._reported and self._is_urgent(finding):
                self._reported.add(key)
                self._on_new(finding)

    def _is_urgent(self, finding: Finding) -> bool:
        """A pile is, if it may not fit."""
        capacity = self._capture.setup.capacity_bytes
        is_huge = capacity is not None and 2 * (finding.bytes or 0) > capacity
        return finding.code in (*ALARMS, "garbage") or (finding.code == "pile_up" and is_huge)


def _merged(stage: str) -> str:
    return "validate" if stage == SANITY_CHECK else stage

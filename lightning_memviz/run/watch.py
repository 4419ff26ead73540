"""Watches the whole run with no hook on the model: counter readings, and now and then a search for growth."""

import time

from lightning_memviz.analysis.growth import Growth, Sample
from lightning_memviz.analysis.retention import thin_history
from lightning_memviz.capture import counters, holdings
from lightning_memviz.capture.subject import Subject
from lightning_memviz.records import Capture, Reading
from lightning_memviz.run.guard import warn
from lightning_memviz.run.schedule import SANITY, Schedule
from lightning_memviz.units import MIB

SEARCH_EVERY = 12  # batches: as often as a search is considered
EARLY_BATCHES = (12, 24, 48, 72, 96)  # of each stage, after which it is not put off
EARLY_EPOCH_EDGES = 12
TIME_SHARE = 0.001  # of the run, for later searches
TIME_SHARE_WHILE_GROWING = 0.03
GROWING_BYTES = 4 * MIB
LEVEL_SECONDS = 0.25  # between looks at whether memory is growing
_GROWTH_CODES = ("leak", "host_growth")


class Watch:
    def __init__(self, capture: Capture, schedule: Schedule) -> None:
        self._capture, self._schedule = capture, schedule
        self.host_peak = 0  # the largest that was traced
        self._host = counters.HostCounters()
        self._growth = Growth(capture.rank)
        self._warned: set[tuple[str, str]] = set()
        self._edges = 0
        self._searched_batch = -1
        self._searched_time = self._search_seconds = self._levelled_time = 0.0
        self._high_water = 0

    def read(self, subject: Subject, stage: str, step: int) -> None:
        device, workers = counters.read_device(subject.device), self._host.workers()
        reading = Reading(
            stage=stage,
            step=step,
            batch=self._schedule.batches.total(),
            seconds=round(time.time() - self._capture.started, 3),
            allocated_bytes=device.allocated,
            reserved_bytes=device.reserved,
            max_allocated_bytes=device.max_allocated,
            device_used_bytes=device.used,
            host_rss_bytes=self._host.own() + workers,
            worker_bytes=workers,
        )
        self._capture.history.append(reading)
        self._capture.history = thin_history(self._capture.history)

    def after_batch(self, subject: Subject, count: int) -> None:
        """Called after every ``SEARCH_EVERY`` batches of a stage, with how many it has had."""
        if count in EARLY_BATCHES or self._can_afford(subject):
            self.search(subject)

    def at_epoch_edge(self, subject: Subject, ended: str | None) -> None:
        if self._searched_batch != self._schedule.batches.total():
            self._edges += 1
            if self._edges > EARLY_EPOCH_EDGES and not self._can_afford(subject):
                return
            self._sample(subject)
        if ended:
            self._growth.end_epoch(_merged(ended))
            self._judge()

    def search(self, subject: Subject) -> None:
        if self._searched_batch != self._schedule.batches.total():
            self._sample(subject)
            self._judge()

    def _can_afford(self, subject: Subject) -> bool:
        now = time.perf_counter()
        idle = now - self._searched_time
        if idle * TIME_SHARE >= self._search_seconds:
            return True
        if idle * TIME_SHARE_WHILE_GROWING < self._search_seconds or now < self._levelled_time + LEVEL_SECONDS:
            return False
        self._levelled_time = now
        if any(finding.code in _GROWTH_CODES for finding in self._capture.findings):
            return False  # the growth has its explanation
        return self._growth.has_suspect() or self._level(subject) > self._high_water + GROWING_BYTES

    def _level(self, subject: Subject) -> int:
        return self._host.own() + (counters.allocated(subject.device) or 0)

    def _sample(self, subject: Subject) -> None:
        started = time.perf_counter()
        batches: dict[str, int] = {}
        for stage, count in self._schedule.batches.items():
            batches[_merged(stage)] = batches.get(_merged(stage), 0) + count
        self._growth.add(Sample(batches, set(), holdings.search(subject), self._host.own() + self._host.workers()))
        self._searched_batch = self._schedule.batches.total()
        self._high_water = max(self._high_water, self._level(subject))
        self._searched_time = time.perf_counter()
        self._search_seconds = self._searched_time - started

    def _judge(self) -> None:
        found = self._growth.findings(self.host_peak)
        self._capture.findings = [each for each in self._capture.findings if each.code not in _GROWTH_CODES] + found
        for finding in found:
            if (finding.code, finding.location) not in self._warned:
                self._warned.add((finding.code, finding.location))
                rank = f" on rank {finding.rank}" if self._capture.world_size > 1 else ""
                warn(f"{finding.code}{rank}: {finding.message}")


def _merged(stage: str) -> str:
    return "validate" if stage == SANITY else stage

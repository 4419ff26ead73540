"""All ranks' captures as one job, with a summary of each traced batch."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.blocks import BlockTable
from lightning_memviz.model.capture import Capture, Trace
from lightning_memviz.model.failure import Failure
from lightning_memviz.model.labels import CATEGORIES, HOST, PHASES
from lightning_memviz.model.plan import Plan
from lightning_memviz.model.tree import MemoryTree
from lightning_memviz.model.view import TableView


@dataclass(frozen=True, eq=False)
class TracedBatch:
    """One traced batch on one device of one rank."""

    capture: Capture
    trace: Trace
    table: BlockTable
    start: int
    end: int
    peak_event: int  # where the peak was not measured, the event with the most that a scan found
    held: int
    by_category: tuple[int, ...]

    @classmethod
    def of(cls, capture: Capture, trace: Trace, table: BlockTable) -> "TracedBatch":
        view = TableView(table)
        totals, peak = view.totals, view.peak_event
        by_category = tuple(view.by_category(peak).tolist())
        return cls(capture, trace, table, int(totals[0]), int(totals[-1]), peak, int(totals[peak]), by_category)

    @property
    def rank(self) -> int:
        return self.capture.rank

    @property
    def peak(self) -> int | None:
        return self.held if self.table.measured else None

    @property
    def peak_phase(self) -> str | None:
        return PHASES[self.table.phases.phase[self._segment]] if self.table.measured else None

    @property
    def peak_layer(self) -> str | None:
        return self.table.layers[self.table.phases.layer[self._segment]] if self.table.measured else None

    @property
    def capacity(self) -> int | None:
        setup = self.capture.setup
        return setup.capacity_bytes if setup.device == self.table.device else None

    @property
    def run_reserved(self) -> int | None:
        """The most that torch reserved on this device in the whole run, as far as that is known."""
        setup, traced = self.capture.setup, self.table.peak_reserved
        if traced is None or setup.device != self.table.device:
            return traced
        return max(traced, setup.max_reserved_bytes)

    @property
    def _segment(self) -> int:
        return bisect_right(self.table.phases.start, self.peak_event) - 1

    def as_dict(self) -> dict[str, Any]:
        """Its row of the ``batches`` table."""
        return {
            "rank": self.rank,
            "device": self.table.device,
            "trace": self.trace.index,
            **vars(self.trace.position),
            "shapes": self.trace.position.shapes_text or None,
            "start_bytes": self.start,
            "peak_bytes": self.peak,
            "end_bytes": self.end,
            "peak_phase": self.peak_phase,
            "peak_layer": self.peak_layer,
            "peak_reserved_bytes": self.table.peak_reserved,
            "complete": self.trace.complete,
            "warmup": self.trace.warmup,
            "plan": self.capture.setup.plan is not None,
        }

    def tree(self, category: int | None = None, *, maxima: bool = False) -> MemoryTree:
        view = TableView(self.table)
        rows = view.rows(self.peak_event)
        tree = MemoryTree(self.capture.setup.model)
        sizes = rows.most if maxima else rows.held
        for layer, kind, size in zip(
            view.blocks.layer[rows.block], view.blocks.category[rows.block], sizes, strict=True
        ):
            if size and category in (None, kind):
                tree.add(self.table.layers[layer], size, CATEGORIES[kind])
        return tree


class UntracedPeak(NamedTuple):
    capture: Capture
    size: int
    when: str


class DamagedFile(NamedTuple):
    rank: int
    error: str


def worst_of(batches: Iterable[TracedBatch]) -> TracedBatch | None:
    """The highest peak, on an accelerator if there is one. The first of equals."""
    return max(batches, key=lambda each: (each.table.device != HOST, each.table.measured, each.held), default=None)


class Job:
    """Captures of one run.

    Args:
        damaged: The files that could not be read.
        whole: Whether ranks that are absent should have been there.
    """

    def __init__(self, captures: Sequence[Capture], damaged: Sequence[DamagedFile] = (), *, whole: bool = True) -> None:
        self.captures = [each.copy() for each in sorted(captures, key=lambda capture: capture.rank)]
        self.damaged = list(damaged)
        self.whole = whole
        self.world_size = max(capture.world_size for capture in captures)

    @property
    def plan(self) -> Plan | None:
        return self.captures[0].setup.plan

    @property
    def failure(self) -> Failure | None:
        """That of the first rank that ran out of memory."""
        return next((failure for capture in self.captures for failure in capture.failures), None)

    @cached_property
    def batches(self) -> list[TracedBatch]:
        return [
            TracedBatch.of(capture, trace, table)
            for capture in self.captures
            for trace in capture.traces
            for table in trace.tables
        ]

    @cached_property
    def worst(self) -> TracedBatch | None:
        return worst_of(self.batches)

    @cached_property
    def deciding(self) -> TracedBatch | None:
        """The batch to look at first. A plan's verdict rests on reserved memory, which may rise after the worst one."""
        if not (self.plan and self.worst):
            return self.worst
        return max([self.worst, *self.batches], key=lambda batch: batch.table.peak_reserved or 0)

    @cached_property
    def untraced_peak(self) -> UntracedPeak | None:
        """The highest peak of any rank, if only the allocator's counter has it."""
        found = (UntracedPeak(each, peak.size, peak.when) for each in self.captures if (peak := each.counter_peak))
        highest = max(found, key=lambda peak: peak.size, default=None)
        traced = self.worst.peak if self.worst and self.worst.table.device != HOST else None
        return highest if highest and highest.size > (traced or 0) else None

    @property
    def peak_bytes(self) -> int | None:
        """The highest peak that is known, whether or not it was traced."""
        return self.untraced_peak.size if self.untraced_peak else self.worst.peak if self.worst else None

    @cached_property
    def steady_worst(self) -> TracedBatch | None:
        """The worst batch but for warm-up batches and the ends of epochs. Advice is about this one."""
        return worst_of(batch for batch in self.batches if batch.trace.is_steady)

    @cached_property
    def by_rank(self) -> dict[int, list[TracedBatch]]:
        found: dict[int, list[TracedBatch]] = {}
        for batch in self.batches:
            found.setdefault(batch.rank, []).append(batch)
        return found

    @cached_property
    def worst_by_rank(self) -> list[TracedBatch]:
        return [worst for batches in self.by_rank.values() if (worst := worst_of(batches))]

    def measured_worst(self, name: str) -> TracedBatch:
        """The worst batch, for uses that mean nothing without a peak."""
        if self.worst is None or self.worst.peak is None:
            raise MemvizError(f"{name} has no measured peak: `lightning-memviz summary` says why")
        return self.worst

    def peers_of(self, batch: TracedBatch) -> list[TracedBatch]:
        """The whole, measured and steady batches of the same rank and device."""
        return [
            each
            for each in self.by_rank[batch.rank]
            if each.table.device == batch.table.device and each.table.measured
            if each.trace.complete and each.trace.is_steady
        ]

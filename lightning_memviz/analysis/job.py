"""All ranks' captures as one job, with a summary of each traced batch."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightning_memviz.analysis.book import Book
from lightning_memviz.errors import MemvizError
from lightning_memviz.records import CATEGORIES, HOST, PHASES, Capture, Finding, Ledger, Trace
from lightning_memviz.tree import MemoryTree


@dataclass(frozen=True, eq=False)
class Batch:
    """One traced batch on one device of one rank."""

    capture: Capture
    trace: Trace
    ledger: Ledger
    start: int
    end: int
    moment: int  # of the peak; where that was not measured, of the most that the census found
    held: int
    by_category: tuple[int, ...]

    @classmethod
    def of(cls, capture: Capture, trace: Trace, ledger: Ledger) -> "Batch":
        book = Book(ledger)
        level, moment = book.level, book.peak_moment
        by_category = tuple(book.by_category(moment).tolist())
        return cls(capture, trace, ledger, int(level[0]), int(level[-1]), moment, int(level[moment]), by_category)

    @property
    def rank(self) -> int:
        return self.capture.rank

    @property
    def peak(self) -> int | None:
        return self.held if self.ledger.measured else None

    @property
    def peak_phase(self) -> str | None:
        return PHASES[self.ledger.stretch_phase[self._stretch]] if self.ledger.measured else None

    @property
    def peak_layer(self) -> str | None:
        return self.ledger.layers[self.ledger.stretch_layer[self._stretch]] if self.ledger.measured else None

    @property
    def capacity(self) -> int | None:
        setup = self.capture.setup
        return setup.capacity_bytes if setup.device == self.ledger.device else None

    @property
    def _stretch(self) -> int:
        return bisect_right(self.ledger.stretch_start, self.moment) - 1

    def as_dict(self) -> dict[str, Any]:
        """Its row of the ``batches`` table."""
        return {
            "rank": self.rank,
            "device": self.ledger.device,
            "trace": self.trace.index,
            **vars(self.trace.position),
            "start_bytes": self.start,
            "peak_bytes": self.peak,
            "end_bytes": self.end,
            "peak_phase": self.peak_phase,
            "peak_layer": self.peak_layer,
            "peak_reserved_bytes": self.ledger.peak_reserved,
            "complete": self.trace.complete,
            "warmup": self.trace.warmup,
        }

    def tree(self, category: int | None = None, *, maxima: bool = False) -> MemoryTree:
        book = Book(self.ledger)
        rows = book.rows(self.moment)
        tree = MemoryTree(self.capture.setup.model)
        sizes = rows.most if maxima else rows.held
        for layer, kind, size in zip(book.layer[rows.block], book.category[rows.block], sizes, strict=True):
            if size and category in (None, kind):
                tree.add(self.ledger.layers[layer], size, CATEGORIES[kind])
        return tree


def worst_of(batches: Iterable[Batch]) -> Batch | None:
    """The highest peak, on an accelerator if there is one. The first of equals."""
    return max(batches, key=lambda each: (each.ledger.device != HOST, each.ledger.measured, each.held), default=None)


class Job:
    """Captures of one run.

    Args:
        problems: Findings about files that could not be read.
        whole: Whether ranks that are absent should have been there.
    """

    def __init__(self, captures: Sequence[Capture], problems: Sequence[Finding] = (), *, whole: bool = True) -> None:
        # A live capture goes on growing, and a job is a snapshot.
        self.captures = [
            replace(each, traces=[*each.traces], history=[*each.history], findings=[*each.findings])
            for each in sorted(captures, key=lambda capture: capture.rank)
        ]
        self.problems = list(problems)
        self.whole = whole
        self.world_size = max(capture.world_size for capture in captures)

    @cached_property
    def batches(self) -> list[Batch]:
        return [
            Batch.of(capture, trace, ledger)
            for capture in self.captures
            for trace in capture.traces
            for ledger in trace.ledgers
        ]

    @cached_property
    def worst(self) -> Batch | None:
        return worst_of(self.batches)

    @cached_property
    def steady_worst(self) -> Batch | None:
        """The worst batch but for warm-up batches. Advice is about this one."""
        return worst_of(batch for batch in self.batches if not batch.trace.warmup)

    @cached_property
    def by_rank(self) -> dict[int, list[Batch]]:
        found: dict[int, list[Batch]] = {}
        for batch in self.batches:
            found.setdefault(batch.rank, []).append(batch)
        return found

    @cached_property
    def worst_by_rank(self) -> list[Batch]:
        return [worst for batches in self.by_rank.values() if (worst := worst_of(batches))]

    def measured_worst(self, name: str) -> Batch:
        """The worst batch, for uses that mean nothing without a peak."""
        if self.worst is None or self.worst.peak is None:
            raise MemvizError(f"{name} has no measured peak: `lightning-memviz summary` says why")
        return self.worst

    def peers_of(self, batch: Batch) -> list[Batch]:
        """The whole, measured batches of the same rank and device, without warm-up batches."""
        return [
            each
            for each in self.by_rank[batch.rank]
            if each.ledger.device == batch.ledger.device and each.ledger.measured
            if each.trace.complete and not each.trace.warmup
        ]

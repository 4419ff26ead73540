"""One rank needs much more than the others, and so sets the limit for all."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memviz.analysis.largest import largest_layers
from lightning_memviz.changes.base import MIN_BYTES
from lightning_memviz.model.findings import Finding
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.labels import CATEGORIES
from lightning_memviz.model.view import TableView

MIN_SHARE = 0.1


@dataclass(frozen=True)
class RankImbalance:
    worst: TracedBatch
    median: TracedBatch
    category: str  # the one that differs most
    layer: str  # the layer or attribute of it that differs most
    layers_excess: int


def find(job: Job) -> Iterator[Finding]:
    steady = (worst_of(each for each in batches if not each.trace.warmup) for batches in job.by_rank.values())
    peaks = sorted((batch for batch in steady if batch and batch.table.measured), key=lambda batch: batch.held)
    if len(peaks) < 2:
        return
    worst, typical = peaks[-1], peaks[(len(peaks) - 1) // 2]
    # A rank that stopped early has not reached its peak.
    if len({len(batch.capture.traces) for batch in (worst, typical)}) > 1 and not typical.capture.finished:
        return
    excess = worst.held - typical.held
    if excess < max(MIN_BYTES, MIN_SHARE * worst.held):
        return
    gaps = [high - low for high, low in zip(worst.by_category, typical.by_category, strict=True)]
    category = CATEGORIES[gaps.index(max(gaps))]
    details = RankImbalance(worst, typical, category, *_largest_difference(worst, typical, category))
    yield Finding("rank_imbalance", worst.rank, f"rank {worst.rank}", excess, details)


def _largest_difference(worst: TracedBatch, typical: TracedBatch, category: str) -> tuple[str, int]:
    gaps: Counter[str] = Counter()
    for batch, sign in ((worst, 1), (typical, -1)):
        view = TableView(batch.table)
        view.blocks.size[view.blocks.category != CATEGORIES.index(category)] = 0
        for row in largest_layers(view, batch.peak_event, len(view.blocks.size), folded=True):
            gaps[row.name] += sign * row.size
    return gaps.most_common(1)[0]

"""One rank needs much more than the others, and so sets the limit for all."""

from collections import Counter
from collections.abc import Iterator

from lightning_memviz.analysis.largest import largest_layers
from lightning_memviz.findings.what_if import MIN_BYTES
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.labels import CATEGORIES
from lightning_memviz.model.run import Finding
from lightning_memviz.model.units import format_share, format_size, layer_label
from lightning_memviz.model.view import TableView

MIN_SHARE = 0.1
_ADVICE = {
    "activations": "Give the ranks batches of like size, for example by grouping samples by length.",
    "retained": "Look for tensors that only this rank keeps, such as gathered results.",
    "optimizer": "Its share of the optimizer state is larger: split the largest parameters, or use FSDP.",
}
_ADVICE["temporaries"] = _ADVICE["inputs"] = _ADVICE["activations"]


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
    message = (
        f"Rank {worst.rank} peaks at {format_size(worst.held)} and the median rank at {format_size(typical.held)}; "
        f"the largest difference is in {category}{_what_differs(worst, typical, category)}. "
        f"{_ADVICE.get(category, 'Compare the two in the report.')} "
        f"Evening it out would save up to {format_size(excess)}, {format_share(excess, worst.held)} of the peak."
    )
    yield Finding("rank_imbalance", worst.rank, f"rank {worst.rank}", excess, message)


def _what_differs(worst: TracedBatch, typical: TracedBatch, category: str) -> str:
    """The layer or attribute that differs most, and the batches if they differ."""
    gaps: Counter[str] = Counter()
    for batch, sign in ((worst, 1), (typical, -1)):
        view = TableView(batch.table)
        view.blocks.size[view.blocks.category != CATEGORIES.index(category)] = 0
        for row in largest_layers(view, batch.peak_event, len(view.blocks.size), folded=True):
            gaps[row.name] += sign * row.size
    ((name, gap),) = gaps.most_common(1)
    ours, theirs = (f"{each.trace.position.stage} batch {each.trace.position.shapes}" for each in (worst, typical))
    batches = (
        f". Its peak is in a {ours}, and the other's in a {theirs}"
        if ours != theirs and worst.trace.position.shapes
        else ""
    )
    return f", most of all in {layer_label(name)} ({format_size(gap, signed=True)}){batches}"

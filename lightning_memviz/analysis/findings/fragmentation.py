"""torch keeps far more memory reserved than its tensors ever needed at once."""

from collections.abc import Iterator

from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import Finding
from lightning_memviz.units import MIB, format_share, format_size

MIN_BYTES = 128 * MIB
MIN_SHARE = 0.2  # of what is reserved


def advice(expandable: bool) -> str:
    if expandable:
        return "Expandable segments are on already: use fewer different shapes, for example by padding lengths."
    return "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def find(job: Job) -> Iterator[Finding]:
    found = filter(None, (_on_rank(job, worst) for worst in job.worst_by_rank))
    yield from sorted(found, key=lambda finding: -(finding.bytes or 0))[:1]


def _on_rank(job: Job, worst: Batch) -> Finding | None:
    """The gap must be there at the last two times that it was seen, and must have been reserved during this run."""
    batches = [each for each in job.by_rank[worst.rank] if each.ledger.device == worst.ledger.device]
    samples = worst.capture.history if worst.ledger.device == worst.capture.setup.device else []
    seen = [(each.trace.position.step, each.ledger.reserved[-1]) for each in batches if each.ledger.reserved]
    seen += [(sample.step, sample.reserved_bytes) for sample in samples if sample.reserved_bytes is not None]
    seen.sort(key=lambda pair: pair[0])
    if len({step for step, _ in seen}) < 2 or not batches[0].ledger.reserved:
        return None
    reserved = min(seen[-1][1], next(size for step, size in reversed(seen) if step != seen[-1][0]))
    needed = max([worst.held, *(sample.max_allocated_bytes or 0 for sample in samples)])
    gap = reserved - needed
    if reserved <= batches[0].ledger.reserved[0] or gap < max(MIN_BYTES, MIN_SHARE * reserved):
        return None
    message = (
        f"torch keeps {format_size(reserved)} reserved, but the highest measured peak is {format_size(needed)}. "
        f"The other {format_size(gap)} ({format_share(gap, reserved)}) are free blocks that did not fit later "
        f"requests. {advice(worst.capture.setup.expandable_segments)}"
    )
    return Finding("fragmentation", worst.rank, worst.ledger.device, gap, message)

"""torch keeps far more memory reserved than its tensors ever needed at once."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memviz.model.findings import Finding
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import BUCKETS, COMMUNICATION
from lightning_memviz.model.units import MIB

MIN_BYTES = 128 * MIB
MIN_SHARE = 0.2  # of what is reserved
MANY_STREAMS = 6  # FSDP uses five


@dataclass(frozen=True)
class Fragmentation:
    reserved: int
    needed: int
    gap: int
    expandable_segments: bool
    streams: int = 0  # if the caches of idle streams make up most of the gap


def find(job: Job) -> Iterator[Finding]:
    if job.failure and job.failure.idle:  # the post-mortem judges that, at the moment which matters
        return
    found = filter(None, (_on_rank(job, worst) for worst in job.worst_by_rank))
    yield from sorted(found, key=lambda finding: -(finding.bytes or 0))[:1]


def _on_rank(job: Job, worst: TracedBatch) -> Finding | None:
    """The gap must be there at the last two times that it was seen, and must have been reserved during this run."""
    batches = [each for each in job.by_rank[worst.rank] if each.table.device == worst.table.device]
    samples = worst.capture.history if worst.table.device == worst.capture.setup.device else []
    if not all(len(each.table.reserved.size) for each in (batches[0], batches[-1])):
        return None
    by_step = {
        each.trace.position.step: int(each.table.reserved.size[-1])
        for each in batches
        if each.table.measured and len(each.table.reserved.size)
    }
    by_step.update((sample.step, sample.reserved_bytes) for sample in samples if sample.reserved_bytes is not None)
    if len(by_step) < 2:
        return None
    reserved = min(by_step[step] for step in sorted(by_step)[-2:])
    if (cache := worst.capture.setup.cache) and cache.reserved_bytes > by_step[max(by_step)]:  # it has grown since
        reserved = cache.reserved_bytes
    counted = worst.capture.counter_peak
    needed = max([worst.held, counted.size if counted else 0, *(sample.max_allocated_bytes or 0 for sample in samples)])
    gap = reserved - worst.capture.setup.private_pool_bytes - needed
    # DDP broadcasts the weights through a buffer, and then replaces its first buckets. Both stay in the cache.
    left_by_ddp = worst.by_category[COMMUNICATION] * (BUCKETS in worst.table.tensors)
    if reserved <= int(batches[0].table.reserved.size[0]) or gap - 2 * left_by_ddp < max(
        MIN_BYTES, MIN_SHARE * reserved
    ):
        return None
    streams = cache.streams if cache and cache.streams >= MANY_STREAMS and 2 * cache.on_idle_streams >= gap else 0
    # The lasting gap has decided. The figures are those of the whole run, as the peak is.
    most = max(reserved, worst.run_reserved or 0, *by_step.values())
    gap += most - reserved
    details = Fragmentation(most, needed, gap, worst.capture.setup.expandable_segments, streams)
    return Finding("fragmentation", worst.rank, worst.table.device, gap, details)

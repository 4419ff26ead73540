"""A headline says in one sentence how high the peak is, and where it falls."""

from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import HOST
from lightning_memviz.model.units import format_share, format_size, printable
from lightning_memviz.report.sentences.failure import first_line


def headline(job: Job, batch: TracedBatch) -> str:
    """Returns the answer for one batch in a sentence, without its capital."""
    device = printable(batch.table.device)
    when = _which_batch(job, batch)
    if batch.peak is None:
        return f"the peak on {device} was not measured; a tensor scan found {format_size(batch.held)} ({when})"
    whole = "host memory" if batch.table.device == HOST else "the device"
    share = share_of_capacity(job, batch.peak, batch.capacity, whole)
    return f"peak {format_size(batch.peak)} on {device}{share} at {when}, {peak_location(batch)}"


def run_headline(job: Job) -> str:
    """Returns the headline of the whole run, whose peak may lie outside the traced batches."""
    if peak := job.untraced_peak:
        setup = peak.capture.setup
        device = printable(setup.device)
        if job.world_size > 1:
            device += f" of rank {peak.capture.rank}"
        share = share_of_capacity(job, peak.size, setup.capacity_bytes)
        return f"peak {format_size(peak.size)} on {device}{share} {printable(peak.when)}"
    if job.worst:
        return headline(job, job.worst)
    return "no batch was traced"


def failure_headline(job: Job) -> str | None:
    failure = job.failure
    if not failure:
        return None
    where = []
    if job.world_size > 1:
        where.append(f"rank {failure.rank}")
    if at := failure.position:
        where.append(f"{at.stage} step {at.step}")
    sentence = first_line(failure).removesuffix(".")
    if where:
        sentence += f" ({', '.join(where)})"
    return printable(f"{sentence}.")


def peak_location(batch: TracedBatch) -> str:
    if batch.trace.is_epoch_end and not batch.peak_layer:
        return "at the end of the epoch"
    if batch.peak_phase == "other":
        return "outside forward, backward and optimizer"
    if batch.peak_layer:
        return f"in {batch.peak_phase} of {printable(batch.peak_layer)}"
    return f"in {batch.peak_phase}"


def share_of_capacity(job: Job, size: int, capacity: int | None, whole: str = "the device") -> str:
    """Returns the share in brackets, to follow a size.

    Tensors are only a part of what must fit. So beside a verdict or a failure, their share would mislead, and is left
    out.
    """
    if not capacity or job.plan or job.failure:
        return ""
    return f" ({format_share(size, capacity)} of {whole})"


def _which_batch(job: Job, batch: TracedBatch) -> str:
    position = batch.trace.position
    which = f"{printable(position.stage)} step {position.step}"
    if job.world_size > 1:
        which = f"rank {batch.rank}, {which}"
    if batch.trace.warmup:
        which += " (cuDNN's warm-up)"
    return which

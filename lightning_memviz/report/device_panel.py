"""How the memory of a whole device adds up, at one moment. A sentence is a list of texts and sizes."""

from typing import Any

from lightning_memviz.model.failure import Failure
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.plan import Plan
from lightning_memviz.report.sentences.plan import outside_torch

Panel = dict[str, Any]


def of_job(job: Job) -> Panel | None:
    """A verdict or a failure has one sum, whichever batch is selected."""
    if job.plan:
        return _of_plan(job, job.plan)
    return _of_failure(job, job.failure) if job.failure else None


def of_batch(batch: TracedBatch) -> Panel | None:
    reserved, outside, capacity = batch.table.peak_reserved, batch.table.outside, batch.capacity
    if reserved is None:
        return None
    parts, sentence = _within_torch(batch.held, reserved, "at this batch's peak")
    if outside is None or reserved + outside > (capacity or reserved + outside):  # it was read after the batch
        return {"parts": parts, "sentence": [*sentence, ". What else was on the device then was not measured."]}
    neighbours = batch.capture.setup.neighbour_bytes
    parts += _outside_torch(outside, neighbours)
    used = reserved + outside + (neighbours or 0)
    if capacity:
        parts.append(("free", max(capacity - used, 0), "on the device"))
    sentence += [". With ", outside, " outside torch"]
    if neighbours:
        sentence += [" and ", neighbours, " of other processes"]
    sentence += [", nvidia-smi shows about ", used, "."]
    return {"parts": parts, "sentence": sentence, "capacity": capacity}


def _outside_torch(own: int, neighbours: int | None) -> list[tuple[str, int, str]]:
    if neighbours is None:
        return [("outside torch", own, "the CUDA context, NCCL and any other processes, which could not be told apart")]
    parts = [("outside torch", own, "the CUDA context and NCCL")]
    if neighbours:
        parts.append(("other processes", neighbours, "on the same GPU"))
    return parts


def _of_plan(job: Job, plan: Plan) -> Panel:
    capacity, needed = job.captures[0].setup.capacity_bytes or 0, plan.reserved_bytes + plan.allowance_bytes
    if (batch := job.deciding) and batch.table.peak_reserved == plan.reserved_bytes and not job.untraced_peak:
        parts, sentence = _within_torch(batch.held, plan.reserved_bytes, "at the deciding batch's peak")
    else:
        parts, sentence = (
            [("reserved", plan.reserved_bytes, "by torch, at most")],
            [plan.reserved_bytes, " is reserved"],
        )
    what = outside_torch(plan)
    parts.append(("outside torch", plan.allowance_bytes, f"left for {what}"))
    sentence += [". With ", plan.allowance_bytes, f" for {what}, the job needs ", needed, " of the card's ", capacity]
    if needed > capacity:
        sentence += [": it is short by ", needed - capacity, "."]
    elif plan.fits:
        parts.append(("free", capacity - needed, "to spare"))
        sentence.append(".")
    else:
        sentence.append(". But an allocation fails before the card is full.")
    return {"parts": parts, "sentence": sentence, "capacity": capacity, "short": max(needed - capacity, 0)}


def _of_failure(job: Job, failure: Failure) -> Panel | None:
    if not (failure.idle and failure.held and failure.allocation.size):
        return None
    held, idle = sum(size for _, size in failure.held.categories), failure.idle
    parts, sentence = _within_torch(held, held + idle.unused, "when the allocation failed")
    setup = next(each for each in job.captures if each.failures).setup
    capacity = setup.capacity_bytes if setup.device == failure.allocation.device else None
    if failure.allocation.is_limited:
        capacity = held + idle.unused + idle.free
    rest, neighbours = (capacity or 0) - held - idle.unused - idle.free, failure.allocation.neighbour_bytes
    if rest > 0:
        parts += _outside_torch(max(rest - (neighbours or 0), 0), neighbours)
    parts.append(("free", idle.free, "what torch could still take"))
    sentence = ["When ", failure.allocation.size, " could not be allocated: ", *sentence, ", and ", idle.free, " free."]
    sentence += [" The capacity is the limit that was set for torch."] * failure.allocation.is_limited
    return {"parts": parts, "sentence": sentence, "capacity": capacity if rest >= 0 else None}


def _within_torch(held: int, reserved: int, when: str) -> tuple[list[tuple[str, int, str]], list[str | int]]:
    unused = max(reserved - held, 0)
    parts = [("allocated", held, f"tensors, {when}"), ("unused", unused, "reserved by torch, for later tensors")]
    return parts, [held, " allocated + ", unused, " unused = ", reserved, " reserved by torch"]

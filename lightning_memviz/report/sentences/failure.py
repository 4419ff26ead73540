"""These sentences are the post-mortem of a run that ran out of memory, and say what was held at an instant."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath

from lightning_memviz.findings.out_of_memory import squared_size
from lightning_memviz.model.failure import FailedAllocation, Failure, HeldSummary, IdleMemory, LikeTensors, TracedPeak
from lightning_memviz.model.position import Position
from lightning_memviz.model.units import count_of, format_size, layer_label
from lightning_memviz.report.sentences.savings import against_fragmentation

UNKNOWN_NEIGHBOURS = "It is unknown whether other processes hold a part of this GPU: a container can hide them."


def about_neighbours(size: int) -> str:
    return f"Other processes held {format_size(size)} of this GPU. nvidia-smi lists them."


def first_line(failure: Failure) -> str:
    return next(post_mortem(failure))


def what_failed(failed: FailedAllocation) -> str:
    sentence = f"Out of memory on {failed.device}"
    if failed.layer:
        sentence += f" in {failed.layer}"
    sentence += f" during {failed.phase}"
    if failed.size:
        sentence += f", asking for {format_size(failed.size)}"
    return f"{sentence}."


def post_mortem(failure: Failure) -> Iterator[str]:
    """Yields the lines of the post-mortem."""
    if failure.verbatim:
        yield from failure.verbatim.split("\n")
        return
    failed = failure.allocation
    yield what_failed(failed)
    if failed.neighbour_bytes:
        yield about_neighbours(failed.neighbour_bytes)
    if failed.hides_neighbours:
        yield UNKNOWN_NEIGHBOURS
    if failed.is_a_retry:
        yield (
            "It came in the except block of an earlier one, whose traceback still holds that attempt's tensors: "
            "leave the except block before you try again."
        )
    if failure.position:
        yield _when(failure.position)
    if failed.hook:
        yield f"The hook {failed.hook} was running."
    if failed.source:
        yield f"At {failed.source}"
    if length := squared_size(failure):
        yield (
            f"That allocation is as large as a tensor with two dimensions of {length:,}, a size in this batch. "
            "Look for a broadcast such as [N, 1] with [N], or compute the pairs in chunks."
        )
    if failure.held and failure.held.categories:
        yield from _held(failure.held)
    if failure.last_trace:
        yield _last_trace(failure.last_trace)
    if failure.idle:
        yield _fragmentation(failure.idle, is_limited=failed.is_limited)


def held_in_all(held: HeldSummary) -> str:
    total = sum(size for _, size in held.categories)
    method = "traced" if held.traced else "from a tensor scan"
    return f"Held then: {format_size(total)} ({method}): {_listed(held.categories)}."


def like_tensors(tensors: LikeTensors) -> str:
    kind = count_of(tensors.number, "block")
    if tensors.shape:
        kind = f"{tensors.number} x {tensors.dtype} {tensors.shape}"
    parts = (kind, format_size(tensors.bytes), tensors.what, PurePath(tensors.source).name)
    return ", ".join(filter(None, parts))


def _when(at: Position) -> str:
    sentence = f"Stage {at.stage}, step {at.step}"
    if at.batch_idx is not None:
        sentence += f", batch {at.batch_idx}"
    if at.shapes:
        sentence += f"; shapes {at.shapes_text}"
    return f"{sentence}."


def _last_trace(last: TracedPeak) -> str:
    at = last.position
    which = f"{at.stage} step {at.step}"
    if at.batch_size is not None:
        which += f", batch size {at.batch_size}"
    return f"The last trace ({which}) peaked at {format_size(last.size)}."


def _held(held: HeldSummary) -> Iterator[str]:
    yield held_in_all(held)
    yield f"Largest layers: {_listed((layer_label(layer), size) for layer, size in held.layers)}."
    if held.attributes:
        yield f"Largest attributes: {_listed(held.attributes)}."
    if held.tensors:
        yield "Largest tensors:"
        yield from (f"  {like_tensors(each)}" for each in held.tensors)


def _listed(sizes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes)


def _fragmentation(idle: IdleMemory, *, is_limited: bool) -> str:
    free = "was free on the device"
    if is_limited:
        free = "was left under the job's memory fraction"
    room = f"{format_size(idle.unused)} was reserved but unused, and {format_size(idle.free)} {free}"
    if not idle.is_to_blame:
        return f"Fragmentation is not to blame: only {room}."
    cure = against_fragmentation(expandable_segments=idle.expandable_segments)
    return f"Fragmentation is to blame: {room}. That is enough, but not in one piece. {cure}"

"""Tensors that the run does not use: those from before it began, and garbage that awaits collection."""

from collections import defaultdict
from collections.abc import Iterator

from lightning_memviz.findings.leaks.hidden import MUCH_ON_THE_HOST, Hidden, is_notable_garbage
from lightning_memviz.findings.leaks.holders import Holding
from lightning_memviz.model.labels import HOST
from lightning_memviz.model.run import Finding
from lightning_memviz.model.units import format_names, format_size

_MAX_VARIABLES = 3


def at_the_start(hidden: Hidden, rank: int, device: str, least: int) -> Iterator[Finding]:
    by_variable: dict[str, Holding] = defaultdict(Holding)
    for holder, held in hidden.held.items():
        if holder.is_users:
            by_variable[holder.variable].add(held)
    for variable, held in sorted(by_variable.items(), key=lambda pair: -pair[1].size)[:_MAX_VARIABLES]:
        if place := _where(held, device, least):
            message = (
                f"The variable {variable} has held {place} since before the first batch, and is no part of the "
                "model or its data. If you are done with it, as with a loaded checkpoint or an earlier model, "
                "delete it."
            )
            yield Finding("leftover", rank, variable.partition(" ")[0], held.size, message)
    if is_notable_garbage(hidden.garbage, least) and (place := _where(hidden.garbage, device, least)):
        message = (
            f"Before the first batch, {place} was garbage in reference cycles{_owners(hidden)}. "
            "A model and its Trainer refer to each other, so call gc.collect() after you let go of earlier ones."
        )
        yield Finding("leftover", rank, "garbage", hidden.garbage.size, message)
    if is_notable_garbage(hidden.out_of_time, least) and (place := _where(hidden.out_of_time, device, least)):
        message = (
            f"Before the first batch, {place} was in tensors that are no part of the model or its data. The search "
            "for their holder ran out of time. If they belong to an earlier model, delete it and call gc.collect()."
        )
        yield Finding("leftover", rank, "", hidden.out_of_time.size, message)


def garbage_of_batches(hidden: Hidden, rank: int, device: str, least: int) -> Finding | None:
    if not (place := _where(hidden.garbage, device, least)):
        return None
    message = (
        f"Batches left tensors of {place} in reference cycles{_owners(hidden)}. Only Python's garbage collector frees "
        "them, and it does not know their size. Break the cycle, or call gc.collect() every few batches."
    )
    return Finding("garbage", rank, next(iter(hidden.garbage_owners), ""), hidden.garbage.size, message)


def _where(held: Holding, device: str, least: int) -> str | None:
    if (on_device := held.size - held.on_host) >= least:
        return f"{format_size(on_device)} on {device if device != HOST else 'an accelerator'}"
    is_large = held.on_host >= (least if device == HOST else max(least, MUCH_ON_THE_HOST))
    return f"{format_size(held.on_host)} on the host" if is_large else None


def _owners(hidden: Hidden) -> str:
    return f", held by objects of {format_names(hidden.garbage_owners)}" if hidden.garbage_owners else ""

"""Says what a traced batch could not measure."""

from collections.abc import Iterator

from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.job import Batch
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.records import HOST, OTHER
from lightning_memviz.units import MIB, layer_label

_NAMED = 3


def gaps(tracer: Tracer, batch: Batch) -> Iterator[tuple[str, str]]:
    """Each gap's location and message. They do not vary from batch to batch, so each is recorded once."""
    inventory, ledger = tracer.inventory, batch.ledger
    if tracer.unheard:
        yield "", f"Peaks and activations were not measured, only the census: {tracer.unheard}."
    elif not ledger.measured:
        yield "", f"Peaks and activations were not measured on {ledger.device}: its allocator reports no events."
    if not tracer.unheard and tracer.calls.was_displaced:
        yield (
            "",
            (
                "Totals are measured, but some activations and temporaries are not split by layer: "
                "a debugger or another tool had Python's trace function."
            ),
        )
    if compiled := inventory.layers.compiled:
        names = ", ".join(map(layer_label, compiled[:_NAMED]))
        more = f" and {len(compiled) - _NAMED} more" if len(compiled) > _NAMED else ""
        yield (
            compiled[0],
            f"Totals are measured, but activations are not split by layer in compiled code: {names}{more}.",
        )
    for layer in inventory.layers.replicated:
        yield layer, "What DataParallel's replica threads allocate is not measured by layer."
    if inventory.subject.unknown_strategy():
        name = inventory.subject.strategy()
        yield name, f"{name} is not a known strategy: its own shards and buffers are in `other`, or on the CPU unseen."
    if ledger.device == HOST and ledger.measured and batch.trace.complete:
        if inventory.unfinished:
            yield "", "The search for retained tensors ran out of time, so the host's totals may be too low."
        book = Book(ledger)
        if book.by_category(book.moments - 1)[OTHER] > max(MIB, batch.held // 100):
            message = (
                "Some tensors outlive their batch with no owner that can be reached (a global, a closure or a cache). "
                "The host keeps no total, so later batches leave them out."
            )
            yield "", message

"""This module says what a traced batch could not measure."""

from collections.abc import Iterator

from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.model.gaps import Gap, GapKind
from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.labels import HOST, NO_OWNER, OTHER
from lightning_memviz.model.units import MIB, layer_label
from lightning_memviz.model.view import TableView


def gaps(tracer: Tracer, batch: TracedBatch) -> Iterator[Gap]:
    """Yields the batch's gaps. They do not vary from batch to batch, so each is recorded once."""
    scanner = tracer.scanner
    table = batch.table
    if tracer.not_recorded:
        yield Gap(GapKind.NO_PEAK, reason=tracer.not_recorded)
    else:
        yield from _in_a_recorded_batch(tracer, batch)
    for layer in scanner.layers.replicated:
        yield Gap(GapKind.DATA_PARALLEL, layer)
    if scanner.adapter.has_unknown_strategy():
        name = scanner.adapter.strategy_name()
        yield Gap(GapKind.UNKNOWN_STRATEGY, name, (name,))
    if table.device == HOST and table.measured and batch.trace.complete:
        if scanner.walked.unfinished:
            yield Gap(GapKind.SLOW_SCAN)
        view = TableView(table)
        left_behind = view.by_category(view.event_count - 1)[OTHER]
        if left_behind > max(MIB, batch.held // 100):  # less would hardly change the later batches' totals
            yield Gap(GapKind.NO_OWNER, NO_OWNER)


def _in_a_recorded_batch(tracer: Tracer, batch: TracedBatch) -> Iterator[Gap]:
    if not batch.table.measured:
        yield Gap(GapKind.OTHER_DEVICE, names=(batch.table.device,))
    if tracer.calls.was_displaced:
        yield Gap(GapKind.MISSED_LAYERS)
    if tracer.skipped_a_backward:
        yield Gap(GapKind.LARGE_BACKWARD)
    if tracer.calls.missed_lines:
        yield Gap(GapKind.MISSED_LINES)
    if regions := tracer.regions_not_split:
        yield Gap(GapKind.COMPILED_CODE, regions[0], tuple(map(layer_label, regions)))

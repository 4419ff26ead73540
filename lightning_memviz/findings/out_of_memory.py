"""What an allocation that failed was up against."""

from dataclasses import replace
from typing import NamedTuple

from lightning_memviz.analysis.held import Held
from lightning_memviz.model.capture import Capture, Trace
from lightning_memviz.model.events import FailureState
from lightning_memviz.model.failure import FailedAllocation, Failure, IdleMemory, TracedPeak
from lightning_memviz.model.job import TracedBatch, worst_of
from lightning_memviz.model.labels import PHASES
from lightning_memviz.model.position import Position
from lightning_memviz.model.units import MIB
from lightning_memviz.model.view import TableView

_LARGE_ALLOCATION, _ROUNDING, _LONG = 256 * MIB, 2 * MIB, 1024
_MUCH_UNUSED = 0.05  # of what is in use


class FailedBatch(NamedTuple):
    position: Position
    trace: Trace | None  # if it was being traced


def of_live_run(capture: Capture, state: FailureState, batch: FailedBatch | None) -> Failure:
    """A trace has activations by layer, and knows where backward was. A stack shows neither."""
    failed, held = state.allocation, Held.from_scan(*state.scanned)
    for table in batch.trace.tables if batch and batch.trace and state.is_in_trace else ():
        if table.device == failed.device and table.measured and table.failed_at is not None:
            view, event = TableView(table), table.failed_at
            held = Held.from_table(view, event)
            if not failed.layer and failed.phase != "optimizer":
                failed = replace(failed, phase=PHASES[view.phase_at[event]], layer=table.layers[view.layer_at[event]])
    in_use = sum(block.size for block in held.blocks)
    idle = _idle_memory(failed, state.unused, in_use, expandable_segments=state.expandable_segments)
    return Failure(capture.rank, failed, batch.position if batch else None, held.summary(), _last_trace(capture), idle)


def of_snapshot(capture: Capture, failed: FailedAllocation) -> Failure:
    (table,) = (table for table in capture.traces[0].tables if table.device == failed.device)
    view, event = TableView(table), table.failed_at or 0
    assert view.reserved_at is not None
    reserved = min(view.reserved_at[event], view.reserved_at[-1])  # torch empties its cache first
    unused = max(int(reserved - view.totals[event]), 0)
    idle = _idle_memory(failed, unused, int(view.totals[event]), expandable_segments=capture.setup.expandable_segments)
    return Failure(capture.rank, failed, held=Held.from_table(view, event).summary(), idle=idle)


def squared_size(failure: Failure) -> int | None:
    """A size in the batch whose square, times its other sizes, gives an allocation that dwarfs all else."""
    asked, held = failure.allocation.size or 0, failure.held.categories if failure.held else []
    if not failure.position or asked < max(_LARGE_ALLOCATION, 2 * sum(size for _, size in held)):
        return None
    sizes = sorted({size for shape in failure.position.shapes for size in shape.sizes}, reverse=True)[:8]
    for size in (each for each in sizes if each >= _LONG):
        others = [1, *(each for each in sizes if each != size)]
        widths = {width * first * second for width in (2, 4, 8) for first in others for second in others}
        if any(0 <= asked - width * size**2 <= _ROUNDING for width in widths if width):
            return size
    return None


def _idle_memory(
    failed: FailedAllocation, unused: int | None, in_use: int, *, expandable_segments: bool
) -> IdleMemory | None:
    """On a device that is nearly full of tensors, a later allocation would have failed all the same."""
    if not failed.size or unused is None or failed.free is None:
        return None
    is_to_blame = unused > _MUCH_UNUSED * in_use and unused + failed.free >= failed.size
    return IdleMemory(unused, failed.free, is_to_blame, expandable_segments)


def _last_trace(capture: Capture) -> TracedPeak | None:
    complete = [trace for trace in capture.traces if trace.complete]
    last = worst_of(TracedBatch.of(capture, trace, table) for trace in complete[-1:] for table in trace.tables)
    return None if not last or last.peak is None else TracedPeak(last.trace.position, last.peak)

"""The account of an allocation that failed."""

from typing import NamedTuple

from lightning_memviz.analysis.held import Held
from lightning_memviz.findings.fragmentation import advice
from lightning_memviz.model.events import FailedAllocation
from lightning_memviz.model.job import TracedBatch, worst_of
from lightning_memviz.model.labels import OOM, PHASES
from lightning_memviz.model.run import Capture, Finding, Position, Trace
from lightning_memviz.model.units import format_size
from lightning_memviz.model.view import TableView


class FailedBatch(NamedTuple):
    position: Position
    trace: Trace | None  # if it was being traced


class Evidence(NamedTuple):
    """The state at the failure."""

    failure: FailedAllocation
    held: Held
    unused: int | None  # reserved by a caching allocator, and in use by no tensor
    expandable_segments: bool = False
    is_in_trace: bool = True  # False if the allocator did not fail, so that a failure in the trace is an earlier one

    @classmethod
    def from_snapshot(cls, capture: Capture, failure: FailedAllocation) -> "Evidence":
        (table,) = (table for table in capture.traces[0].tables if table.device == failure.device)
        view, event = TableView(table), table.failed_at or 0
        assert view.reserved_at is not None
        unused = (
            min(view.reserved_at[event], view.reserved_at[-1]) - view.totals[event]
        )  # torch empties its cache first
        return cls(failure, Held.from_table(view, event), max(int(unused), 0), capture.setup.expandable_segments)

    def post_mortem(self, capture: Capture, batch: FailedBatch | None) -> Finding:
        trace = batch.trace if batch and self.is_in_trace else None
        failure, held = self._refined_by(trace) if trace else (self.failure, self.held)
        layer = f" in {failure.layer}" if failure.layer else ""
        asked = f", asking for {format_size(failure.size)}" if failure.size else ""
        lines = [
            f"Out of memory on {failure.device}{layer} during {failure.phase}{asked}.",
            _which_batch(batch) if batch else "",
            failure.hook and f"The hook {failure.hook} was running.",
            failure.source and f"At {failure.source}",
            *(held.describe() if held.blocks else []),
            _last_trace(capture),
            self._fragmentation(),
        ]
        return Finding(OOM, capture.rank, failure.layer or failure.phase, failure.size, "\n".join(filter(None, lines)))

    def _refined_by(self, trace: Trace) -> tuple[FailedAllocation, Held]:
        """A trace has activations by layer, and knows where backward was. A stack shows neither."""
        failure = self.failure
        for table in trace.tables:
            if table.device == failure.device and table.measured and table.failed_at is not None:
                view, event = TableView(table), table.failed_at
                if not failure.layer and failure.phase != "optimizer":
                    phase, layer = PHASES[view.phase_at[event]], table.layers[view.layer_at[event]]
                    failure = failure._replace(phase=phase, layer=layer)
                return failure, Held.from_table(view, event)
        return failure, self.held

    def _fragmentation(self) -> str:
        size, unused, free = self.failure.size, self.unused, self.failure.free
        if not size or unused is None or free is None:
            return ""
        room = f"{format_size(unused)} was reserved but unused, and {format_size(free)} was free on the device"
        if not unused or unused + free < size:
            return f"Fragmentation is not to blame: only {room}."
        cure = advice(self.expandable_segments)
        return f"Fragmentation is to blame: {room}. That is enough, but not in one piece. {cure}"


def _which_batch(batch: FailedBatch) -> str:
    at = batch.position
    index = "" if at.batch_idx is None else f", batch {at.batch_idx}"
    shapes = f"; shapes {at.shapes}" if at.shapes else ""
    return f"Stage {at.stage}, step {at.step}{index}{shapes}."


def _last_trace(capture: Capture) -> str:
    complete = [trace for trace in capture.traces if trace.complete]
    last = worst_of(TracedBatch.of(capture, trace, table) for trace in complete[-1:] for table in trace.tables)
    if not last or last.peak is None:
        return ""
    at = last.trace.position
    size = "" if at.batch_size is None else f", batch size {at.batch_size}"
    return f"The last trace ({at.stage} step {at.step}{size}) peaked at {format_size(last.peak)}."

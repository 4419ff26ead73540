"""A point says what was held at a moment that the user asked about."""

from bisect import bisect_right

from lightning_memviz.analysis.held import Held
from lightning_memviz.capture import counters
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.model.capture import Capture, Point, Trace
from lightning_memviz.model.view import TableView
from lightning_memviz.report.sentences.failure import held_in_all

MAX_POINTS = 200  # the first and the latest hundred
_MAX_LINES = 200  # of one point's tree, since each point is saved in the capture


class Points:
    def __init__(self, capture: Capture) -> None:
        self._points = capture.points
        self._in_trace: list[tuple[Point, str, int]] = []

    def add(self, label: str, step: int, adapter: TrainingAdapter, tracer: Tracer | None) -> None:
        device = str(adapter.device)
        storages = TensorScanner(adapter).everything(results=[])
        held = Held.from_scan(storages.get(device, {}).values(), counters.allocated(adapter.device))
        point = Point(label, step, _lines(held))
        self._points.append(point)
        if tracer:
            self._in_trace.append((point, device, tracer.elapsed_us()))
        del self._points[MAX_POINTS // 2 : -MAX_POINTS // 2]
        del self._in_trace[:-MAX_POINTS]

    def refine(self, trace: Trace) -> None:
        """Rewrites the points of a step that has been replayed, which can now give activations by layer."""
        for point, device, time_us in self._in_trace:
            for table in trace.tables:
                if table.device == device and table.measured and point.step == trace.position.step:
                    event = bisect_right(table.time_us.tolist(), time_us) - 1
                    point.lines[:] = _lines(Held.from_table(TableView(table), event))
        self._in_trace.clear()


def _lines(held: Held) -> list[str]:
    outline = held.tree().to_text(max_depth=3).splitlines()
    return [held_in_all(held.summary()), *outline[:_MAX_LINES]]

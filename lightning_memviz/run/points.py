"""What was held at the moments that the user asked about."""

from bisect import bisect_right

from lightning_memviz.analysis.postmortem import Held
from lightning_memviz.capture import counters
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.subject import Subject
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.records import Capture, Point, Trace

MAX_POINTS = 200  # the first and the latest hundred
_MAX_LINES = 200


class Points:
    def __init__(self, capture: Capture) -> None:
        self._points = capture.points
        self._in_trace: list[tuple[Point, str, int]] = []

    def add(self, label: str, step: int, subject: Subject, tracer: Tracer | None) -> None:
        device = str(subject.device)
        census = Inventory(subject).everything(results=[])
        held = Held.from_census(census.get(device, {}).values(), counters.allocated(subject.device))
        self._points.append(point := Point(label, step, _lines(held)))
        if tracer:
            self._in_trace.append((point, device, tracer.elapsed_us()))
        del self._points[MAX_POINTS // 2 : -MAX_POINTS // 2], self._in_trace[:-MAX_POINTS]

    def refine(self, trace: Trace) -> None:
        """Once their step is replayed, its points can give activations by layer."""
        for point, device, time_us in self._in_trace:
            for ledger in trace.ledgers:
                if ledger.device == device and ledger.measured and point.step == trace.position.step:
                    point.lines[:] = _lines(Held.from_ledger(ledger, bisect_right(ledger.time_us, time_us) - 1))
        self._in_trace.clear()


def _lines(held: Held) -> list[str]:
    return [*held.describe()[:1], *held.tree().to_text(max_depth=3).splitlines()[:_MAX_LINES]]

"""Follows the batches of a run, traces those that the schedule chooses, and keeps their block tables."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_memviz.capture.adapter import Progress, TrainingAdapter
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.capture.sources.base import Unsupported
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.findings.out_of_memory.post_mortem import FailedBatch
from lightning_memviz.model.job import TracedBatch, worst_of
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.retention import trace_to_drop
from lightning_memviz.model.run import Capture, Position, Trace
from lightning_memviz.replay import replay
from lightning_memviz.runtime.archive import Archive
from lightning_memviz.runtime.gaps import gaps
from lightning_memviz.runtime.guard import Guard, warn
from lightning_memviz.runtime.options import Options
from lightning_memviz.runtime.points import Points
from lightning_memviz.runtime.schedule import Decision, Schedule
from lightning_memviz.runtime.warmup import Warmup


@dataclass(slots=True)
class _RunningBatch:
    stage: str
    batch_idx: int | None
    shapes: BatchShapes
    decision: Decision | None
    progress: Progress | None = None  # at its start, if it is traced


class Batches:
    def __init__(self, capture: Capture, options: Options, guard: Guard, archive: Archive) -> None:
        self._capture, self._guard, self._archive = capture, guard, archive
        self.schedule = Schedule(options)
        self.tracer: Tracer | None = None
        self.worst: TracedBatch | None = None
        self._running: _RunningBatch | None = None
        self._points = Points(capture)
        self._warmup = Warmup()
        self._unsupported: Unsupported | None = None
        self._traced = 0
        self._peaks: dict[int, int] = {}  # of the traces that are kept, by index

    def start(self, adapter: TrainingAdapter, stage: str, batch: Any, batch_idx: int | None) -> None:
        self.drop()
        shapes = BatchShapes.of(batch)
        index = self.schedule.step if batch_idx is None else batch_idx
        running = self._running = _RunningBatch(stage, index, shapes, self.schedule.decide(stage, shapes, adapter))
        if running.decision:
            running.progress = adapter.progress()
            with _collector_paused():
                self.tracer = Tracer(TensorScanner(adapter), self._unsupported, self._guard.protect)
                self.tracer.start(batch)

    def end(self, adapter: TrainingAdapter, batch: Any, results: Any, batch_idx: int | None) -> str | None:
        """Returns the batch's stage, or None if no batch was running."""
        if not (running := self._running):
            return None
        updated = running.stage == TRAIN and self.schedule.has_updated(adapter.update_counter())
        if not self.tracer:
            self._warmup.is_first(adapter, running.stage, running.shapes)
        elif updated or running.decision is Decision.TRACE:
            with _collector_paused():
                if batch is not None:  # with `dataloader_iter`, the batch is known only now
                    running.batch_idx, running.shapes = batch_idx, BatchShapes.of(batch)
                self._keep_trace(running, self.tracer, batch, results, complete=True)
                self.drop()
        self.drop()
        self.schedule.finish_batch(running.stage, updated)
        return running.stage

    def end_in_failure(self, adapter: TrainingAdapter) -> FailedBatch | None:
        if not (running := self._running):
            return None
        trace = self._keep_trace(running, self.tracer, None, None, complete=False) if self.tracer else None
        self.drop()
        return FailedBatch(self._position(running, adapter.progress()), str(running.shapes), trace)

    def drop(self) -> None:
        """The batch is over, whether or not we were told of its end."""
        tracer, self.tracer, self._running = self.tracer, None, None
        if tracer:
            tracer.release()

    def add_point(self, adapter: TrainingAdapter, label: str) -> None:
        self._points.add(label, self.schedule.step, adapter, self.tracer)

    def describe_setup_once(self, adapter: TrainingAdapter) -> None:
        if not self._capture.setup.model:
            TensorScanner(adapter).describe(self._capture.setup)

    def _keep_trace(self, running: _RunningBatch, tracer: Tracer, batch: Any, results: Any, *, complete: bool) -> Trace:
        capture, scanner = self._capture, tracer.scanner
        recording = tracer.stop(batch, results, complete=complete)
        running.shapes = tracer.first_call or running.shapes
        trace = Trace(
            index=self._traced,
            position=self._position(running, running.progress or Progress()),
            tables=replay(recording, scanner.strategies),
            compiled=scanner.layers.compiled,
            complete=complete,
            warmup=self._warmup.is_first(scanner.adapter, running.stage, running.shapes),
        )
        self._traced += 1
        capture.traces.append(trace)
        self._points.refine(trace)
        scanner.describe(capture.setup)
        if recorded := recording.devices.get(capture.setup.device):
            capture.setup.expandable_segments = recorded.expandable_segments
            capture.setup.private_pool_bytes = recorded.private_pool_bytes

        main = worst_of(TracedBatch.of(capture, trace, table) for table in trace.tables)
        assert main
        self.worst = worst_of(filter(None, (self.worst, main)))
        for location, message in gaps(tracer, main):
            capture.note_gap(location, message)
        if isinstance(tracer.not_recorded, Unsupported) and not self._unsupported:
            self._unsupported = tracer.not_recorded
            warn(f"{tracer.not_recorded}. Peaks and activations will no longer be measured.")

        self._peaks[trace.index] = main.held
        if dropped := trace_to_drop(capture.traces, self._peaks):
            capture.traces = [each for each in capture.traces if each is not dropped]
            del self._peaks[dropped.index]
        self._archive.save_trace(trace, dropped)
        return trace

    def _position(self, running: _RunningBatch, progress: Progress) -> Position:
        step, size = self.schedule.step, running.shapes.batch_size
        return Position(running.stage, step, progress.epoch, progress.global_step, running.batch_idx, size)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Our many short-lived objects would start garbage collections that the run would not have had."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

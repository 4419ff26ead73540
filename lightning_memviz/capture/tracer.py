"""Traces one batch: the allocator's events, the running layers and the tensor scans, from start to stop."""

from typing import Any

from torch.optim import Optimizer

from lightning_memviz.capture import counters
from lightning_memviz.capture.backward import BackwardTracer
from lightning_memviz.capture.calls import CallTracer, Protect
from lightning_memviz.capture.clock import Clock, now
from lightning_memviz.capture.scan.result import FreedStorages
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.capture.sources import source_for
from lightning_memviz.capture.sources.base import EventSource, NotRecorded, private_api
from lightning_memviz.capture.torch_private.dynamo import is_compiled_function, never_compiled
from lightning_memviz.model.events import OptimizerStep, PhaseChange, Recording, Scan, Storages
from lightning_memviz.model.labels import IN_OPTIMIZER


class Tracer:
    """Where events cannot be recorded, ``not_recorded`` says why, and the recording holds the scans alone.

    Args:
        protect: Wraps each hook that runs inside the user's code, so that no error of ours gets out of it.
    """

    def __init__(self, scanner: TensorScanner, not_recorded: NotRecorded | None, protect: Protect) -> None:
        self.scanner = scanner
        self.not_recorded = not_recorded
        self.first_call: BatchShapes | None = None  # the model's arguments, where the front end never sees the batch
        self.calls = CallTracer(
            scanner.layers, protect, self._scan_inputs if scanner.adapter.inputs_from_calls else None
        )
        self._protect = protect
        self._source: EventSource | None = None
        self._recording = Recording(0, scanner.layers.names)
        self._freed = FreedStorages()
        self._hooks: list[Any] = []
        self._optimizer_started = 0

    def start(self, batch: Any) -> None:
        device = self.scanner.adapter.device
        storages = self.scanner.everything(batch, freed=self._freed)
        if (total := counters.allocated(device)) is not None:
            self._recording.start_totals[str(device)] = total
        self._add_scan(storages)
        self._hook_optimizers()
        for strategy in self.scanner.strategies:
            strategy.before_batch(self.calls)
        if not self.not_recorded:
            try:
                self._source = source_for(self.scanner.adapter, self.calls)
                BackwardTracer(self.calls)
                self._source.start()
                with private_api():
                    self.calls.start()
            except NotRecorded as reason:
                self._give_up(reason)

    def change_phase(self, phase: int) -> None:
        if phase == IN_OPTIMIZER:
            self._scan_gradients()
        time = now()
        self.calls.add(PhaseChange(time, time, phase))

    def elapsed_us(self) -> int:
        return (now() - self._recording.scans[0].time) // 1000

    def stop(self, batch: Any, results: Any, *, complete: bool) -> Recording:
        recording, end, device = self._recording, now(), self.scanner.adapter.device
        self.calls.stop()
        recording.freed_storages = [each for each in self._freed.stop() if each.time < end]
        if self._source:
            try:
                recording.devices = self._source.read()
            except NotRecorded as reason:
                self._give_up(reason)
        self.release()
        recording.scans.append(Scan(end, self.scanner.everything(batch, [results])))
        recording.spans, recording.complete = self.calls.spans, complete
        recording.outside[str(device)] = counters.read_device(device).outside
        if self._source:
            _convert_times(recording, self._source.clock)
        recording.start = recording.scans[0].time
        return recording

    def release(self) -> None:
        """Take away every hook, and stop recording. It may be called at any point, and again."""
        self.calls.stop()
        while self._hooks:
            self._hooks.pop().remove()
        if self._source:
            self._source.stop()
        self._freed.stop()

    def _give_up(self, reason: NotRecorded) -> None:
        self.not_recorded = type(reason)(str(reason))  # without the traceback, which holds the frames of the run
        self.calls.stop()
        if self._source:
            self._source.stop()
            self._source = None

    def _add_scan(self, storages: Storages) -> None:
        self._recording.scans.append(Scan(now(), storages))

    def _scan_gradients(self) -> None:
        with self.calls.paused():
            self._add_scan(self.scanner.gradients(self._freed))

    def _scan_inputs(self, arguments: Any) -> None:
        if not (self.first_call and self.first_call.shapes):
            self.first_call = BatchShapes.of(arguments)
        self._add_scan(self.scanner.inputs(arguments, self._freed))

    def _hook_optimizers(self) -> None:
        adapter = self.scanner.adapter
        for optimizer in adapter.optimizers() if adapter.hook_optimizers else ():
            if isinstance(optimizer, Optimizer) and not is_compiled_function(optimizer.step):
                before = never_compiled(self._protect(self._before_optimizer))
                after = never_compiled(self._protect(self._after_optimizer))
                self._hooks += [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._scan_gradients()
        self._optimizer_started = now()

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.calls.add(OptimizerStep(self._optimizer_started, now()))
        if len(args) > 1 or kwargs.get("closure"):  # backward ran inside the step
            self._scan_gradients()


def _convert_times(recording: Recording, clock: Clock) -> None:
    """From our own clock to that of the allocator's events."""
    for span in recording.spans:
        span.start, span.end = clock(span.start), clock(span.end)
    for scan in recording.scans:
        scan.time = clock(scan.time)
    for storage in recording.freed_storages:
        storage.time = clock(storage.time)

"""Traces one batch: the allocator's events, the running layers and the tensor scans, from start to stop."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from lightning_memviz.capture import counters, torch_private
from lightning_memviz.capture.backward import BackwardTracer
from lightning_memviz.capture.batch import Shapes, glance
from lightning_memviz.capture.calls import CallTracer, Protect
from lightning_memviz.capture.census import Deaths
from lightning_memviz.capture.clock import now
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.sources import source_for
from lightning_memviz.capture.sources.base import EventSource, NotRecorded, private_api
from lightning_memviz.events import Allocations, Kind, Recording, Sighting, Span, Storages
from lightning_memviz.records import HOST


class Tracer:
    """Where events cannot be recorded, ``unheard`` says why and the recording holds the censuses alone.

    Args:
        protect: Wraps each hook that runs inside the user's code, so that no error of ours gets out of it.
    """

    def __init__(self, inventory: Inventory, unheard: NotRecorded | None, protect: Protect) -> None:
        self.inventory = inventory
        self._protect: Protect = lambda hook: torch_private.never_compiled(protect(hook))
        self.unheard = unheard
        self._source: EventSource | None = None
        on_model_call = self._sight_inputs if inventory.subject.inputs_from_calls else None
        self.calls = CallTracer(inventory.layers, protect, on_model_call)
        self._handles: list[Any] = []
        self._sightings: list[Sighting] = []
        self._glimpses: list[tuple[int, int]] = []
        self._deaths = Deaths()
        self._optimizer_started = 0
        self.first_call: Shapes | None = None  # where the front end never sees the batch
        self._start_totals: dict[str, int] = {}
        self._buckets = next(filter(None, (strategy.buckets() for strategy in inventory.strategies)), None)

    def start(self, batch: Any) -> None:
        subject = self.inventory.subject
        held = self.inventory.everything(batch, deaths=self._deaths)
        if (total := counters.allocated(subject.device)) is not None:
            self._start_totals[str(subject.device)] = total
        self._sight(held)
        for optimizer in subject.optimizers() if subject.hook_optimizers else ():
            if isinstance(optimizer, Optimizer) and not torch_private.is_compiled_function(optimizer.step):
                self._handles.append(optimizer.register_step_pre_hook(self._protect(self._before_optimizer)))
                self._handles.append(optimizer.register_step_post_hook(self._protect(self._after_optimizer)))
        if not self.unheard:
            try:
                self._start_recording()
            except NotRecorded as reason:
                self._give_up(reason)

    def mark(self, phase: int) -> None:
        time = now()
        self.calls.add(Span(time, time, Kind.PHASE, None, phase))

    def sight_gradients(self) -> None:
        with self.calls.paused():
            self._sight(self.inventory.gradients(self._deaths))

    def elapsed_us(self) -> int:
        return (now() - self._sightings[0].time) // 1000

    def release(self) -> None:
        """Take away every hook, and stop recording. It may be called at any point, and again."""
        self.calls.stop()
        while self._handles:
            self._handles.pop().remove()
        if self._source:
            self._source.stop()
        self._deaths.stop()

    def stop(self, batch: Any, results: Any) -> Recording:
        end = now()
        self.calls.stop()
        deaths = self._deaths.stop()
        allocations: dict[str, Allocations] = {}
        if self._source:
            try:
                allocations = self._source.read()
            except NotRecorded as reason:
                self._give_up(reason)
        self.release()
        self._sightings.append(Sighting(end, self.inventory.everything(batch, [results])))
        clock: Callable[[int], int] = self._source.clock if self._source else int
        device = self.inventory.subject.device
        return Recording(
            start=clock(self._sightings[0].time),
            end=clock(end),
            layers=self.inventory.layers.names,
            measured=set(allocations),
            allocations=allocations,
            spans=[Span(clock(span.start), clock(span.end), *span[2:]) for span in self.calls.spans],
            sightings=[Sighting(clock(time), held) for time, held in self._sightings],
            deaths=[(clock(time), device, address) for time, device, address in deaths if time < end],
            glimpses=[(clock(time), address) for time, address in self._glimpses],
            start_totals=self._start_totals,
            outside={str(device): counters.read_device(device).outside},
            units=self.inventory.units(),
            buckets=self._buckets,
        )

    def _start_recording(self) -> None:
        subject = self.inventory.subject
        self._source = source_for(subject, self.calls)
        BackwardTracer(self.calls)
        for strategy in self.inventory.strategies:
            strategy.watch_calls(self.calls)
            if subject.device.type == HOST and strategy.keeps_buffers:
                self.calls.watch(torch_private.FSDP2_AFTER_FORWARD, self._glimpse_buffers)
        self._source.start()
        with private_api():
            self.calls.start()

    def _give_up(self, reason: NotRecorded) -> None:
        self.unheard = type(reason)(str(reason))  # without the traceback, which holds the frames of the run
        self.calls.stop()
        if self._source:
            self._source.stop()
            self._source = None

    def _sight(self, held: Storages) -> None:
        self._sightings.append(Sighting(now(), held))

    def _sight_inputs(self, arguments: Any) -> None:
        self.first_call = self.first_call or glance(arguments)[0]
        self._sight(self.inventory.inputs(arguments, self._deaths))

    def _glimpse_buffers(self, frame: FrameType) -> None:
        for strategy in self.inventory.strategies:
            self._glimpses += [(now(), tensor.data_ptr()) for tensor in strategy.buffers_of(frame.f_locals["module"])]

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.sight_gradients()
        self._optimizer_started = now()

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.calls.add(Span(self._optimizer_started, now(), Kind.OPTIMIZER))
        if len(args) > 1 or kwargs.get("closure"):  # backward ran inside the step
            self.sight_gradients()

"""Traces one batch: a session, the layer marks and the censuses, from start to stop."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_memviz.capture import counters, torch_private
from lightning_memviz.capture.allocator import Clock, Session, Unheard, now
from lightning_memviz.capture.batch import Shapes, glance
from lightning_memviz.capture.census import Deaths
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.marks import LayerMarks
from lightning_memviz.events import Allocations, Kind, Recording, Sighting, Span, Storages
from lightning_memviz.records import HOST

Hook = Callable[..., None]


class Tracer:
    """Where the allocator cannot be heard, ``unheard`` says why and the recording holds the censuses alone.

    Args:
        protect: Wraps each hook that runs inside the user's code, so that no error of ours gets out of it.
    """

    def __init__(self, inventory: Inventory, unheard: Unheard | None, protect: Callable[[Hook], Hook]) -> None:
        self.inventory = inventory
        self._protect: Callable[[Hook], Hook] = lambda hook: torch_private.never_compiled(protect(hook))
        self.unheard = unheard
        self._session: Session | None = None
        self._marks: LayerMarks | None = None
        self._handles: list[Any] = []
        self._spans: list[Span] = []
        self._sightings: list[Sighting] = []
        self._glimpses: list[tuple[int, int]] = []
        self._deaths = Deaths()
        self._optimizer_started = 0
        self.first_call: Shapes | None = None  # where the front end never sees the batch
        self._start_totals: dict[str, int] = {}
        self._buckets = next(filter(None, (strategy.buckets() for strategy in inventory.strategies)), None)

    def start(self, batch: Any) -> None:
        subject, strategies = self.inventory.subject, self.inventory.strategies
        held = self.inventory.everything(batch, deaths=self._deaths)
        if (total := counters.allocated(subject.device)) is not None:
            self._start_totals[str(subject.device)] = total
        self._clock = Clock()
        self._sight(held)
        if not self.unheard:
            try:
                self._session = Session(
                    labels=any(strategy.needs_labels for strategy in strategies),
                    operators=any(strategy.needs_operators for strategy in strategies),
                )
            except Unheard as reason:
                self.unheard = reason
        if self._session:
            on_call = self._protect(self._sight_inputs) if subject.inputs_from_calls else None
            may_lose_frees = subject.device.type == HOST and any(strategy.keeps_buffers for strategy in strategies)
            on_return = self._protect(self._glimpse_buffers) if may_lose_frees else None
            self._marks = LayerMarks(self.inventory.layers, self._session, on_call, on_return)
        for optimizer in subject.optimizers() if subject.hook_optimizers else ():
            if isinstance(optimizer, Optimizer) and not torch_private.is_compiled_function(optimizer.step):
                self._handles.append(optimizer.register_step_pre_hook(self._protect(self._before_optimizer)))
                self._handles.append(optimizer.register_step_post_hook(self._protect(self._after_optimizer)))

    def mark(self, phase: int) -> None:
        time = now()
        self._spans.append(Span(time, time, Kind.PHASE, None, phase))

    def sight_gradients(self) -> None:
        self._sight(self.inventory.gradients(self._deaths))

    def elapsed_us(self) -> int:
        return (now() - self._sightings[0].time) // 1000

    def release(self) -> None:
        """Take away every hook, and end the session. It may be called at any point, and again."""
        if self._marks:
            self._marks.remove()
        while self._handles:
            self._handles.pop().remove()
        if self._session:
            self._session.stop()
        self._deaths.stop()

    def stop(self, batch: Any, results: Any) -> Recording:
        clock, end = self._clock, now()
        clock.calibrate()
        deaths = self._deaths.stop()
        self.release()
        self._sightings.append(Sighting(end, self.inventory.everything(batch, [results])))
        recording = Recording(
            start=clock(self._sightings[0].time),
            end=clock(end),
            layers=self.inventory.layers.names,
            measured=set(),
            sightings=[Sighting(clock(time), held) for time, held in self._sightings],
            deaths=[(clock(time), device, address) for time, device, address in deaths if time < end],
            glimpses=[(clock(time), address) for time, address in self._glimpses],
            start_totals=self._start_totals,
            units=self.inventory.units(),
            buckets=self._buckets,
        )
        recording.spans = [span._replace(start=clock(span.start), end=clock(span.end)) for span in self._spans]
        if self._session and self._marks:
            try:
                allocations, ranges = self._session.events(self.inventory.subject.device)
            except Unheard as reason:
                self.unheard = reason
            else:
                self._add_events(recording, allocations, ranges)
                recording.spans += self._marks.spans(clock)
        return recording

    def _add_events(
        self, recording: Recording, allocations: dict[str, Allocations], ranges: list[torch_private.Range]
    ) -> None:
        recording.allocations = allocations
        # Not every allocator reports to the profiler (MPS, cudaMallocAsync, plug-ins), and silence is no flat line.
        recording.measured = {HOST, *allocations}
        meanings: dict[str, tuple[Kind, str | None] | None] = {}
        for start, end, label, sequence_nr in ranges:
            if label is None:
                recording.spans.append(Span(start, end, Kind.NODE, None, sequence_nr))
                continue
            if label not in meanings:
                readings = (strategy.read_label(label) for strategy in self.inventory.strategies)
                meanings[label] = next(filter(None, readings), None)
            if meaning := meanings[label]:
                recording.spans.append(Span(start, end, *meaning))

    def _sight(self, held: Storages) -> None:
        self._sightings.append(Sighting(now(), held))

    def _sight_inputs(self, arguments: Any) -> None:
        self.first_call = self.first_call or glance(arguments)[0]
        self._sight(self.inventory.inputs(arguments, self._deaths))

    def _glimpse_buffers(self, module: nn.Module) -> None:
        for strategy in self.inventory.strategies:
            self._glimpses += [(now(), tensor.data_ptr()) for tensor in strategy.buffers_of(module)]

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.sight_gradients()
        self._optimizer_started = now()

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._spans.append(Span(self._optimizer_started, now(), Kind.OPTIMIZER))
        if len(args) > 1 or kwargs.get("closure"):  # backward ran inside the step
            self.sight_gradients()

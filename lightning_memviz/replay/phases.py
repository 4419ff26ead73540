"""The phase timeline tells which phase and which layer were running at each time. It is worked out from the spans."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from lightning_memviz.model.events import BackwardNode, LayerCall, OptimizerStep, PhaseChange, Sharding, Span
from lightning_memviz.model.labels import IN_BACKWARD, IN_FORWARD, IN_OPTIMIZER, IN_OTHER


class Activity(IntEnum):
    """An activity is what the running code is for."""

    COMPUTING = 0
    SHARDING = 1  # the own work of DDP or FSDP
    COLLECTIVE = 2


class Context(NamedTuple):
    layer: str
    activity: Activity = Activity.COMPUTING
    unit: str | None = None  # the FSDP unit that is being served, where that is known


@dataclass(slots=True)
class Segment:
    """A segment lasts until the next one starts."""

    start: int
    phase: int
    context: Context


_TOP_LEVEL = Context("")


class _NodeMakers:
    """Tells which context made each autograd node. On one thread, sequence numbers rise with time."""

    def __init__(self, at_first: Context) -> None:
        self._first_numbers = [-1]
        self._contexts = [at_first]

    def change(self, next_number: int, context: Context) -> None:
        if next_number >= self._first_numbers[-1]:
            self._first_numbers.append(next_number)
            self._contexts.append(context)

    def of(self, number: int) -> Context:
        return self._contexts[bisect_right(self._first_numbers, number) - 1]


class PhaseTimeline:
    """A timeline divides a batch into segments, each with one phase and context.

    All threads share one timeline, because the training thread waits while backward runs on another.
    """

    def __init__(self, spans: list[Span], start: int) -> None:
        spans = sorted(spans, key=lambda span: (span.start, -span.end))
        earliest = start
        if spans:
            earliest = min(start, spans[0].start)
        self.segments = [Segment(earliest, IN_FORWARD, _TOP_LEVEL)]
        self.backward_starts: list[int] = []
        self.forward_end = start

        self._open_spans: list[Span] = []
        self._outer_contexts: list[Context] = []  # what goes on after each of them
        self._open_nodes = 0
        self._open_optimizers = 0
        self._made_in_forward = _NodeMakers(_TOP_LEVEL)
        self._made_in_recomputation = _NodeMakers(_TOP_LEVEL)  # by reentrant checkpointing
        self._backward_was_announced = False  # then the front end will also say when it ends
        self._unsure_from: int | None = None  # the segment after a node, until we know whether backward goes on
        self._last_node: int | None = None
        self._a_layer_has_ended = False
        self._node_starts = [span.start for span in spans if type(span) is BackwardNode]

        for span in spans:
            while self._open_spans and self._open_spans[-1].end <= span.start:
                self._close()
            self._open(span)
        while self._open_spans:
            self._close()
        self._settle_backward(IN_OTHER)

    def _open(self, span: Span) -> None:
        phase = self.segments[-1].phase
        outer = self.segments[-1].context
        if type(span) is BackwardNode:
            phase = IN_BACKWARD
            outer = context = self._open_node(span)
        elif type(span) is LayerCall:
            phase, context = self._open_layer(span)
            outer = self.segments[-1].context
        elif type(span) is OptimizerStep:
            phase = self._open_optimizer(span)
            outer = context = self.segments[-1].context
        elif type(span) is PhaseChange:
            self._change_phase(span)
            return
        elif type(span) is Sharding:
            unit = span.unit
            if unit is None:
                unit = outer.unit
            context = Context(outer.layer, Activity.SHARDING, unit)
        elif outer.activity is Activity.COMPUTING:
            context = Context(outer.layer, Activity.COLLECTIVE)
        else:  # a collective within other communication
            context = outer
        self._open_spans.append(span)
        self._outer_contexts.append(outer)
        self._begin(span.start, phase, context)

    def _open_node(self, node: BackwardNode) -> Context:
        if not self._open_nodes:
            # Within one backward the numbers fall. A rise means that another forward ran in between.
            if node.number is not None and self._last_node is not None and node.number > self._last_node:
                self._settle_backward(IN_FORWARD)
            if self.segments[-1].phase != IN_BACKWARD:
                self._enter_backward(node.start)
            self._unsure_from = None
            if node.number is not None:
                self._last_node = node.number
        # A node with no number accumulates the gradient that the node before it made.
        context = self.segments[-1].context
        if node.number is not None:
            context = self._makers().of(node.number)
        if not self._open_nodes:
            self._made_in_recomputation = _NodeMakers(context)
        self._open_nodes += 1
        return context

    def _open_layer(self, call: LayerCall) -> tuple[int, Context]:
        activity = Activity.COMPUTING
        if call.is_wrapper:
            activity = Activity.SHARDING
        context = Context(call.layer, activity)
        self._makers().change(call.first_node, context)
        if self._open_nodes or self._backward_was_announced:
            return IN_BACKWARD, context
        self._settle_backward(IN_OTHER)
        return IN_FORWARD, context

    def _open_optimizer(self, step: OptimizerStep) -> int:
        self._settle_backward(IN_OTHER)
        self._open_optimizers += 1
        following = bisect_right(self._node_starts, step.start)
        runs_a_closure = following < len(self._node_starts) and self._node_starts[following] < step.end
        if runs_a_closure:
            return IN_FORWARD
        return IN_OPTIMIZER

    def _change_phase(self, change: PhaseChange) -> None:
        self._settle_backward(IN_OTHER)
        self._backward_was_announced = change.phase == IN_BACKWARD
        if self._backward_was_announced:
            self._enter_backward(change.start)
        self._begin(change.start, change.phase, self._enclosing_layer())

    def _close(self) -> None:
        span = self._open_spans.pop()
        outer = self._outer_contexts.pop()
        if type(span) is BackwardNode:
            # The engine sums and reshapes a node's results after its span, so its context goes on.
            self._open_nodes -= 1
            if not self._open_nodes and not self._backward_was_announced:
                self._unsure_from = len(self.segments)
                self.segments.append(Segment(max(span.end, self.segments[-1].start), IN_BACKWARD, outer))
        elif type(span) is OptimizerStep:
            self._settle_backward(IN_OTHER)
            self._open_optimizers -= 1
            self._begin(span.end, IN_OTHER, self._enclosing_layer())
        else:
            if type(span) is LayerCall:
                self._close_layer(span, outer)
            self._begin(span.end, self.segments[-1].phase, outer)

    def _close_layer(self, call: LayerCall, outer: Context) -> None:
        self._makers().change(call.next_node, outer)
        if self._open_nodes:
            return
        if call.layer:
            self._settle_backward(IN_FORWARD)
            self.forward_end = call.end
            self._a_layer_has_ended = True
            return
        self._settle_backward(IN_OTHER)
        # Whether the top level is a call depends on the strategy, so it counts only if no other layer does.
        if not self._a_layer_has_ended:
            self.forward_end = call.end

    def _enter_backward(self, time: int) -> None:
        self.backward_starts.append(time)
        self._last_node = None
        for segment in reversed(self.segments):  # what leads up to a backward is forward
            if segment.phase != IN_OTHER:
                break
            segment.phase = IN_FORWARD

    def _settle_backward(self, phase: int) -> None:
        """The last node turns out to have ended its backward, and what came after it was in ``phase``."""
        if self._unsure_from is None:
            return
        if phase == IN_OTHER and self._open_optimizers:
            phase = IN_OPTIMIZER
        for segment in self.segments[self._unsure_from :]:
            # FSDP's last hooks are still a part of backward.
            if segment.context.activity is not Activity.SHARDING or segment is self.segments[-1]:
                segment.phase = phase
                segment.context = self._enclosing_layer()
        self._unsure_from = None

    def _makers(self) -> _NodeMakers:
        if self._open_nodes:
            return self._made_in_recomputation
        return self._made_in_forward

    def _enclosing_layer(self) -> Context:
        for span in reversed(self._open_spans):
            if type(span) is LayerCall and not span.is_wrapper:
                return Context(span.layer)
        return _TOP_LEVEL

    def _begin(self, time: int, phase: int, context: Context) -> None:
        last = self.segments[-1]
        if phase != last.phase or context != last.context:
            self.segments.append(Segment(max(time, last.start), phase, context))

"""The course of a batch: which phase and layer were running at each time, worked out from its spans."""

from bisect import bisect_right
from typing import NamedTuple

from lightning_memviz.events import Kind, Span
from lightning_memviz.records import IN_BACKWARD, IN_FORWARD, IN_OPTIMIZER, IN_OTHER

COMPUTING, SHARING, COLLECTING = range(3)  # what the running code is for


class Context(NamedTuple):
    layer: str
    role: int = COMPUTING
    unit: str | None = None  # the FSDP unit that is being served, where its label says


_TOP = Context("")


class _Origins:
    """Which context made each autograd node. Sequence numbers rise with time, on each thread by itself."""

    def __init__(self, before: Context) -> None:
        self._starts = [-1]
        self._contexts = [before]

    def begin(self, sequence_nr: int, context: Context) -> None:
        if sequence_nr >= self._starts[-1]:
            self._starts.append(sequence_nr)
            self._contexts.append(context)

    def of(self, sequence_nr: int) -> Context:
        return self._contexts[bisect_right(self._starts, sequence_nr) - 1]


class Course:
    """Entry ``i`` of ``phases`` and ``contexts`` holds from ``times[i]`` on.

    All threads share one timeline, since the caller waits while backward runs on another.
    """

    def __init__(self, spans: list[Span], start: int) -> None:
        spans = sorted(spans, key=lambda span: (span.start, -span.end))
        self.times = [min(start, spans[0].start) if spans else start]
        self.phases = [IN_FORWARD]
        self.contexts = [_TOP]
        self.backward_starts: list[int] = []
        self.forward_end = start

        self._stack: list[tuple[Span, Context]] = []  # open spans, with the context that they interrupted
        self._forward = _Origins(_TOP)
        self._recomputed = _Origins(_TOP)  # nodes made during backward, by reentrant checkpointing
        self._nodes_open = self._optimizers_open = 0
        self._announced = False  # the front end said that backward began, and will say when it ends
        self._gap: int | None = None  # the first entry after a node, while it is not known that backward goes on
        self._last_nr = -1
        self._layer_has_ended = False

        self._node_starts = [span.start for span in spans if span.kind is Kind.NODE]
        for span in spans:
            while self._stack and self._stack[-1][0].end <= span.start:
                self._close()
            self._open(span)
        while self._stack:
            self._close()
        self._leave_backward(IN_OTHER)

    def _open(self, span: Span) -> None:
        kind = span.kind
        if kind is Kind.NODE:
            self._open_node(span)
            return
        if kind is Kind.PHASE:
            self._leave_backward(IN_OTHER)
            self._announced = span.first == IN_BACKWARD
            if self._announced:
                self._enter_backward(span.start)
            self._emit(span.start, span.first, self._enclosing())
            return

        if kind is Kind.MODULE or kind is Kind.WRAPPER:
            context = Context(span.layer or "", SHARING if kind is Kind.WRAPPER else COMPUTING)
            (self._recomputed if self._nodes_open else self._forward).begin(span.first, context)
            if self._nodes_open or self._announced:
                phase = IN_BACKWARD
            else:
                self._leave_backward(IN_OTHER)
                phase = IN_FORWARD
        elif kind is Kind.OPTIMIZER:
            self._leave_backward(IN_OTHER)
            self._optimizers_open += 1
            following = bisect_right(self._node_starts, span.start)
            runs_closure = following < len(self._node_starts) and self._node_starts[following] < span.end
            phase, context = IN_FORWARD if runs_closure else IN_OPTIMIZER, self.contexts[-1]
        else:
            phase, context = self.phases[-1], self.contexts[-1]
            if kind is Kind.SHARDING:
                context = Context(context.layer, SHARING, context.unit if span.layer is None else span.layer)
            elif context.role == COMPUTING:
                context = Context(context.layer, COLLECTING)
        self._stack.append((span, self.contexts[-1]))
        self._emit(span.start, phase, context)

    def _open_node(self, span: Span) -> None:
        number = span.first
        if self._nodes_open:
            origins = self._recomputed
        else:
            origins = self._forward
            # Within one backward the numbers fall. A rise means that another forward ran in between.
            if self._gap is not None and number > self._last_nr >= 0:
                self._leave_backward(IN_FORWARD)
            if self.phases[-1] != IN_BACKWARD:
                self._enter_backward(span.start)
            self._gap = None
            if number >= 0:
                self._last_nr = number
        # A node with no number accumulates the gradient that the one before it made.
        context = origins.of(number) if number >= 0 else self.contexts[-1]
        if not self._nodes_open:
            self._recomputed = _Origins(context)
        self._nodes_open += 1
        self._stack.append((span, context))
        self._emit(span.start, IN_BACKWARD, context)

    def _close(self) -> None:
        span, before = self._stack.pop()
        kind = span.kind
        if kind is Kind.NODE:
            # The engine sums and reshapes a node's results after its span, so its context goes on.
            self._nodes_open -= 1
            if not self._nodes_open and not self._announced:
                self._gap = len(self.times)
                self._emit(span.end, IN_BACKWARD, before, always=True)
            return
        if kind is Kind.OPTIMIZER:
            self._leave_backward(IN_OTHER)
            self._optimizers_open -= 1
            self._emit(span.end, IN_OTHER, self._enclosing())
            return
        if kind is Kind.MODULE or kind is Kind.WRAPPER:
            (self._recomputed if self._nodes_open else self._forward).begin(span.last, before)
            if not self._nodes_open:
                self._leave_backward(IN_FORWARD if span.layer else IN_OTHER)
                # Whether the top level is a call depends on the strategy, so it counts only if nothing else is.
                if span.layer or not self._layer_has_ended:
                    self.forward_end = span.end
                    self._layer_has_ended = bool(span.layer)
        self._emit(span.end, self.phases[-1], before)

    def _enter_backward(self, time: int) -> None:
        self.backward_starts.append(time)
        self._last_nr = -1
        for index in range(len(self.phases) - 1, -1, -1):  # what leads up to a backward is forward
            if self.phases[index] != IN_OTHER:
                break
            self.phases[index] = IN_FORWARD

    def _leave_backward(self, phase: int) -> None:
        """The last node turns out to have ended its backward: what came since was in ``phase``."""
        if self._gap is None:
            return
        if phase == IN_OTHER and self._optimizers_open:
            phase = IN_OPTIMIZER
        enclosing = self._enclosing()
        for index in range(self._gap, len(self.times)):
            if self.contexts[index].role != SHARING or index == len(self.times) - 1:  # FSDP's hooks are backward's
                self.phases[index], self.contexts[index] = phase, enclosing
        self._gap = None

    def _enclosing(self) -> Context:
        layers = (span.layer for span, _ in reversed(self._stack) if span.kind is Kind.MODULE)
        return Context(next(layers, None) or "")

    def _emit(self, time: int, phase: int, context: Context, *, always: bool = False) -> None:
        if always or phase != self.phases[-1] or context != self.contexts[-1]:
            self.times.append(max(time, self.times[-1]))
            self.phases.append(phase)
            self.contexts.append(context)

"""Notes when each autograd node runs, so that what backward allocates can be given to the layer that made the node.

The nodes get a hook just before a backward, and lose it when that returns. No hook reads or keeps a tensor.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from lightning_memviz.capture.calls import CallTracer, OnReturn
from lightning_memviz.capture.clock import now
from lightning_memviz.capture.torch_private.autograd import (
    MAX_VISITED_NODES,
    RUN_BACKWARD,
    accumulates_gradient,
    backward_creates_graph,
    backward_roots,
    compiles_backward,
    sequence_nr_of,
    sequence_probe,
)
from lightning_memviz.capture.torch_private.dynamo import outside_dynamo
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.model.events import BackwardNode

_MADE_BY = "lightning_memviz.made_by"


class _NodeStart(NamedTuple):
    time: int
    number: int  # the sequence number that tells the node's layer
    next_number: int  # the one that this thread would give to a new node


class BackwardTracer:
    """``may_trace`` gets the number of nodes before each backward, and says whether to follow them."""

    def __init__(self, calls: CallTracer, may_trace: Callable[[int], bool]) -> None:
        self._calls, self._may_trace = calls, may_trace
        self._first_number = sequence_probe()()
        self._made_graph = False
        self.met_a_large_graph = False  # whose nodes were not followed
        calls.follow(RUN_BACKWARD, self._before_backward)

    def _before_backward(self, frame: FrameType) -> OnReturn | None:
        began, starts = now(), []
        trace_this_thread, sequence_nr = self._calls.trace_this_thread, sequence_probe()

        def before_node(number: int, gradients: Any) -> None:
            starts.append(_NodeStart(now(), number, sequence_nr()))
            trace_this_thread()

        # Compiled autograd would take the hooks into its graph.
        nodes = [] if compiles_backward() else _graph(backward_roots(frame))
        count = len(nodes)
        if count >= MAX_VISITED_NODES:
            count, nodes = max(count, sequence_nr() - self._first_number), []
            self.met_a_large_graph = True
        if not self._may_trace(count):
            return None
        hook = outside_dynamo(before_node)
        handles = [
            node.register_prehook(partial(hook, self._number_of(node)))
            for node in nodes
            if not accumulates_gradient(node)  # such a node runs right after the one that feeds it
        ]

        def after_backward(frame: FrameType, results: Any) -> None:
            ended = now()
            for handle in handles:
                handle.remove()
            # A node lasts until the next one starts. The first is taken from the call, to cover its tensor's hooks.
            numbers: list[int | None] = [start.number for start in starts] or [None]
            times = [began, *(start.time for start in starts[1:]), ended]
            for number, (start, end) in zip(numbers, pairwise(times), strict=True):
                self._calls.add(BackwardNode(start, end, number))
            if starts and backward_creates_graph(frame):
                self._mark_new_nodes(frame, results or (), starts)

        return after_backward

    def _number_of(self, node: Any) -> int:
        number: int = sequence_nr_of(node)
        return node.metadata.get(_MADE_BY, number) if self._made_graph else number

    def _mark_new_nodes(self, frame: FrameType, results: Iterable[Any], starts: list[_NodeStart]) -> None:
        """A node that backward made counts as the node that made it. Its own number is of another thread's series."""
        self._made_graph = True
        old = _graph(backward_roots(frame))
        with without_overrides():
            gradients = [*results, *(node.variable.grad for node in old if accumulates_gradient(node))]
            roots = [gradient.grad_fn for gradient in gradients if gradient is not None]
        next_numbers = [start.next_number for start in starts]
        for node in _graph(roots, stop_at=old):
            if maker := bisect_right(next_numbers, sequence_nr_of(node)):
                node.metadata[_MADE_BY] = starts[maker - 1].number


def _graph(roots: Iterable[Any], stop_at: Iterable[Any] = ()) -> list[Any]:
    seen = {None, *stop_at}
    nodes = [root for root in dict.fromkeys(roots) if root not in seen]
    seen.update(nodes)
    for node in nodes:  # grows as we go
        if len(nodes) >= MAX_VISITED_NODES:
            break
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes

"""Reads operators and shapes from an autograd graph, before backward frees it. No tensor is kept."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_memviz.capture.class_cache import cache_by_class
from lightning_memviz.capture.clock import now
from lightning_memviz.capture.layouts import PRODUCTS, RESHAPES, dense_tensors, layout, layout_of_storage
from lightning_memviz.capture.lines import LineLog
from lightning_memviz.capture.torch_private.autograd import kept_on_context, results_of, saved_in_groups, sequence_nr_of
from lightning_memviz.capture.torch_private.modules import child_modules
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.guard import raise_if_from_a_signal
from lightning_memviz.model.origins import ForwardCall, Layout, Operator, Origins, Place, SeenTensor

_Edge = tuple[Any, int]  # a node, and the index of one of its results
Edges = dict[Any, tuple[_Edge, ...]]  # each node with its `next_functions`

_ACCUMULATE = "accumulate_grad"
_VIEWS = RESHAPES | frozenset(  # they allocate nothing in forward
    {"t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "alias", "as_strided", "diagonal", "unfold"}
    | {"slice", "select", "split", "split_with_sizes", "unbind", "view_as_real", "view_as_complex"}
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


class OperatorReader:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._known: dict[int, set[int]] = defaultdict(set)  # numbers by log, as two backwards may share nodes

    def read(
        self, graph: Edges, useful: Container[Any], log: LineLog, number_of: Callable[[Any], int]
    ) -> list[tuple[Any, int, Place]]:
        """Notes the operators of forward and what they saved. Returns each node with its number and its place.

        Nodes that only hand a gradient to a weight are left out. They run right after the node that feeds them.
        """
        places: list[tuple[Any, int, Place]] = []
        names = {node: operator_name(type(node)) for node in graph}
        results = {node: _results(node) for node in graph}
        unfolded: dict[Any, list[Layout]] = {}  # the results of each product, after the reshape that follows it
        new_calls: dict[int, ForwardCall] = {}  # by number
        known = self._known[id(log)]
        with without_overrides():
            for node, edges in graph.items():  # a node comes after one that uses its result
                name = names[node]
                if name == _ACCUMULATE or (name == "t" and names.get(edges[0][0]) == _ACCUMULATE):
                    continue
                number = number_of(node)
                time, line = log.origin_of(number) or (0, None)
                if name in PRODUCTS:
                    edges = _past_reshapes(edges, graph, names)
                elif name in RESHAPES:
                    source, _ = edges[0]
                    if names.get(source) in PRODUCTS and number_of(source) == number - 1:
                        unfolded[source] = results[node]
                layouts = [results[each][index] for each, index in edges if index < len(results.get(each, ()))]
                layouts += results[node]
                if name not in _VIEWS:
                    own_results = unfolded.get(node) or results[node]
                    call = ForwardCall(name, time, line, own_results, is_a_node=True, is_useful=node in useful)
                    layouts += self._note_saved(node, call)
                    if time and number not in known and number == sequence_nr_of(node):
                        known.add(number)
                        new_calls[number] = call
                places.append((node, number, (line, Operator(f"{name}_backward", layouts))))
        self._origins.calls += [new_calls[number] for number in sorted(new_calls)]
        return places

    def read_result(self, call: FrameType, result: Any, start: int) -> None:
        """Notes the result of a layer that ran with gradients off.

        With gradients off there is no graph. Then a layer's result has a shape, and a leaf layer is its operator.
        """
        module = call.f_locals["self"]
        maker = None
        if not child_modules(module):
            maker = ForwardCall(type(module).__name__.lower(), start, None, [])
        with without_overrides():
            self.note_tensors(result, maker)

    def note_tensors(self, value: Any, call: ForwardCall | None = None, *, are_arguments: bool = False) -> list[Layout]:
        """Notes a tensor, or those in a container, and returns their layouts. Turn off overrides first."""
        layouts = []
        time = now()
        for each in dense_tensors(value):
            own = layout(each.shape, each.dtype)
            layouts.append(own)
            storage = each.untyped_storage()
            whole = own
            if own.size != storage.nbytes():
                whole = layout_of_storage(each)
            # A product keeps `weight.t()`.
            if are_arguments and whole is own and len(own.shape) == 2 and not each.is_contiguous():
                whole = layout(own.shape[::-1], each.dtype)
            self._origins.seen.append(SeenTensor(time, storage.data_ptr(), whole, call, are_arguments))
        return layouts

    def _note_saved(self, node: Any, call: ForwardCall) -> list[Layout]:
        """Notes the tensors that a node has saved. Returns the layouts of those in its slots, but for its result."""
        arguments, result, others = saved_in_groups(node)
        layouts = []
        if arguments:
            layouts += self.note_tensors(arguments, call, are_arguments=True)
        if others:
            layouts += self.note_tensors(others, call)
        if kept := kept_on_context(node):
            self.note_tensors(kept, call, are_arguments=True)
        if any(map(_is_packed, (*arguments, *result))):
            self._origins.has_packed_tensors = True
        if result and self.note_tensors(result, call):
            call.address = self._origins.seen[-1].address
        return layouts


@cache_by_class
def operator_name(node_class: type) -> str:
    """Returns the name of a node's operator. ``LogSoftmaxBackward0`` is the node of ``log_softmax``."""
    camel_case = re.sub(r"Backward\d*$", "", node_class.__name__)
    return _WORD_START.sub("_", camel_case).lower()


def _past_reshapes(edges: tuple[_Edge, ...], graph: Edges, names: dict[Any, str]) -> tuple[_Edge, ...]:
    """Returns a product's edges to its inputs as they were before torch folded them."""
    found = []
    for following, index in edges:
        if names.get(following) in RESHAPES:
            found.append(graph[following][0])
        else:
            found.append((following, index))
    return tuple(found)


def _is_packed(saved: Any) -> bool:
    return saved is not None and not issubclass(type(saved), Tensor)


def _results(node: Any) -> list[Layout]:
    try:
        return [layout(tuple(each.shape), each.dtype) for each in results_of(node)]
    except (RuntimeError, TypeError) as error:  # a nested tensor has no plain shape
        raise_if_from_a_signal(error)
        return []

"""Reads operators and shapes from an autograd graph, before backward frees it. No tensor is kept."""

import functools
import re
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from torch import Tensor

from lightning_memviz.capture.clock import now
from lightning_memviz.capture.interrupts import raise_if_from_a_signal
from lightning_memviz.capture.layouts import dense_tensors, layout, layout_of_storage
from lightning_memviz.capture.lines import LineLog
from lightning_memviz.capture.torch_private.autograd import accumulates_gradient, results_of, saved_by, sequence_nr_of
from lightning_memviz.capture.torch_private.modules import child_modules
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.model.origins import ForwardCall, Layout, Operator, Origins, Place, SeenTensor

Edges = dict[Any, tuple[tuple[Any, int], ...]]  # each node with its `next_functions`

_RESHAPES = frozenset({"view", "unsafe_view", "reshape_alias"})
_VIEWS = _RESHAPES | frozenset(  # they allocate nothing in forward
    {"t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "alias", "as_strided", "diagonal", "unfold"}
    | {"slice", "select", "split", "split_with_sizes", "unbind", "view_as_real", "view_as_complex"}
)
# torch folds the batch's dimensions into one for these, and unfolds their result again.
_PRODUCTS = frozenset({"mm", "addmm", "bmm"})
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


class OperatorReader:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._known: set[tuple[int, int]] = set()  # by log and number, as two backwards may share nodes

    def read(self, graph: Edges, log: LineLog, number_of: Callable[[Any], int]) -> dict[Any, Place]:
        """Notes the operators of forward and what they saved. Returns the place that each node's backward has."""
        places: dict[Any, Place] = {}
        results = {node: _results(node) for node in graph}
        names = {node: operator_name(type(node).__name__) for node in graph}
        unfolded: dict[Any, list[Layout]] = {}
        new_calls: dict[int, ForwardCall] = {}  # by number
        with without_overrides():
            for node, edges in graph.items():  # a node comes after one that uses its result
                if accumulates_gradient(node):
                    continue
                name, number = names[node], number_of(node)
                time, line = log.origin_of(number) or (0, None)
                if name in _PRODUCTS:
                    edges = tuple(graph[each][0] if names.get(each) in _RESHAPES else (each, n) for each, n in edges)
                elif name in _RESHAPES and names.get(source := edges[0][0]) in _PRODUCTS:
                    unfolded.update({source: results[node]} if number_of(source) == number - 1 else {})
                layouts = [results[each][index] for each, index in edges if index < len(results.get(each, ()))]
                layouts += results[node]
                if name not in _VIEWS:
                    call = ForwardCall(name, time, line, unfolded.get(node) or results[node])
                    layouts += self.note_tensors(dense_tensors(saved_by(node)), call)
                    if time and number == sequence_nr_of(node) and (id(log), number) not in self._known:
                        self._known.add((id(log), number))
                        new_calls[number] = call
                places[node] = line, Operator(f"{name}_backward", layouts)
        self._origins.calls += [new_calls[number] for number in sorted(new_calls)]
        return places

    def read_result(self, call: FrameType, result: Any, start: int) -> None:
        """With gradients off there is no graph. Then a layer's result has a shape, and a leaf layer is its operator."""
        module = call.f_locals["self"]
        maker = None if child_modules(module) else ForwardCall(type(module).__name__.lower(), start, None, [])
        with without_overrides():
            self.note_tensors(dense_tensors(result), maker)

    def note_tensors(self, tensors: Iterable[Tensor], call: ForwardCall | None = None) -> list[Layout]:
        layouts = []
        for each in tensors:
            layouts.append(own := layout(each.shape, each.dtype))
            if each.is_contiguous():
                self._origins.seen.append(SeenTensor(now(), each.data_ptr(), own, call))
            else:
                address = each.untyped_storage().data_ptr()
                self._origins.seen.append(SeenTensor(now(), address, layout_of_storage(each), call))
        return layouts


@functools.lru_cache(maxsize=1024)
def operator_name(node_class: str) -> str:
    """``LogSoftmaxBackward0`` is the node of ``log_softmax``."""
    return _WORD_START.sub("_", re.sub(r"Backward\d*$", "", node_class)).lower()


def _results(node: Any) -> list[Layout]:
    try:
        return [layout(tuple(each.shape), each.dtype) for each in results_of(node)]
    except (RuntimeError, TypeError) as error:  # a nested tensor has no plain shape
        raise_if_from_a_signal(error)
        return []

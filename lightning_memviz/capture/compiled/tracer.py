"""Traces the generated code of one batch."""

import linecache
import weakref
from collections.abc import Hashable
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.clock import now
from lightning_memviz.capture.compiled.code_map import CodeMap
from lightning_memviz.capture.compiled.fx import map_fx_graph
from lightning_memviz.capture.compiled.inductor import map_inductor_code
from lightning_memviz.capture.compiled.owners import Classes
from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.layouts import dense_tensors
from lightning_memviz.capture.lines import CAN_TRACE_LINES, TraceFunction
from lightning_memviz.capture.torch_private.autograd import running_node_number, sequence_probe
from lightning_memviz.capture.torch_private.generated import GeneratedCall, generated_call
from lightning_memviz.capture.torch_private.modules import own_parameters
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.guard import raise_if_from_a_signal
from lightning_memviz.model.events import LayerCall
from lightning_memviz.model.names import is_within, lineage, parent_of
from lightning_memviz.model.origins import CompiledResult, Origin, Reuse

_MAX_MAPS = 1024  # of one graph: `block.compile()` runs the same graph for every block
# They hold only text and numbers, and last as long as their graph's code.
_maps: weakref.WeakKeyDictionary[Any, dict[Hashable, CodeMap]] = weakref.WeakKeyDictionary()


class CompiledTracer:
    def __init__(self, calls: CallTracer, layers: Layers) -> None:
        self._calls, self._layers = calls, layers
        self._classes = Classes(layers)
        self._weights_of: str | None = None
        self._weights: dict[int, tuple[str, ...]] = {}  # the layers of each parameter, by address
        self._forwards: dict[int, CodeMap] = {}  # by the number of the graph's autograd node
        self._followed: set[str] = set()  # the layers in which a graph ran that had a map
        self._missed: set[str] = set()
        calls.follow_generated_code(self._on_call)

    def regions_not_split(self) -> list[str]:
        """The compiled layers that ran, and whose activations all go to one row."""
        ran = {"", *(span.layer for span in self._calls.spans if type(span) is LayerCall)}
        split = {
            outer for name in self._followed | {parent_of(name) for name in ran if name} for outer in lineage(name)
        }
        unseen = [name for name in self._layers.compiled if name in ran and name not in split]
        return list(dict.fromkeys([*unseen, *sorted(self._missed)]))

    def _on_call(self, frame: FrameType, running: str) -> TraceFunction | None:
        try:
            if not (call := generated_call(frame, may_read_variables=CAN_TRACE_LINES)):
                return None
            code_map = self._map_of(frame, call, running)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise_if_from_a_signal(error)
            self._missed.add(running)
            return None
        self._followed.add(running)
        if code_map.is_forward:
            self._forwards[sequence_probe()() - 1] = code_map
        frame.f_trace_lines = CAN_TRACE_LINES
        return _LineFollower(self._calls, code_map).on_event

    def _map_of(self, frame: FrameType, call: GeneratedCall, running: str) -> CodeMap:
        forward = self._forwards[running_node_number()] if call.is_backward else None
        weights = () if forward else self._layers_of(call.arguments, running)
        sizes = tuple(each if type(each) is int else None for each in call.arguments)
        key = (
            call.graph_text or id(call.module),
            running,
            weights,
            sizes,
            forward and (*forward.roots.values(), *forward.saved.values(), forward.weights, *forward.symbols.values()),
        )
        maps = _maps.setdefault(frame.f_code, {})
        if key not in maps:
            if len(maps) >= _MAX_MAPS:
                maps.clear()
            maps[key] = (
                map_inductor_code(
                    call.graph_text, call.code, frame.f_code.co_firstlineno, weights, sizes, self._classes, forward
                )
                if call.module is None
                else map_fx_graph(call.module, running, weights, sizes, self._layers.names, forward)
            )
        return maps[key]

    def _layers_of(self, arguments: list[Any], running: str) -> tuple[tuple[str, ...], ...]:
        """FSDP gathers parameters anew for each unit, so their addresses are read only now."""
        with without_overrides():
            if running != self._weights_of:
                self._weights_of, self._weights = running, {}
                modules = dropwhile(lambda each: not is_within(each[0], running), self._layers.modules)
                for name, module in takewhile(lambda each: is_within(each[0], running), modules):
                    for address in filter(None, map(_address, own_parameters(module).values())):
                        self._weights[address] = (*self._weights.get(address, ()), name)
            return tuple(self._weights.get(_address(each), ()) for each in arguments)


class _LineFollower:
    """One call of generated code."""

    def __init__(self, calls: CallTracer, code_map: CodeMap) -> None:
        self._calls, self._map = calls, code_map
        self._log, self._sequence_nr = calls.line_log(), sequence_probe()
        self._span: LayerCall | None = None
        self._started = now()
        self._log.enter(self._started, self._sequence_nr())
        outer, _ = self._log.place
        # Dynamo's own code for a function stands on the line of its `def`.
        is_a_call = outer and not linecache.getline(*outer).lstrip().startswith(("def ", "@"))
        self._outer_line = outer if is_a_call and not code_map.has_users_lines else None
        self._allocated: dict[int, int] = {}  # the time, by line

    def on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "line" and (mapped := self._map.lines.get(frame.f_lineno)):
            time, number = now(), self._sequence_nr()
            self._change_layer(mapped.layer, time, number)
            line, operator = mapped.place
            line = line or self._outer_line
            self._log.move(time, number, (line, operator))
            if mapped.allocation == frame.f_lineno:
                self._allocated[mapped.allocation] = time
            elif operator and mapped.size and mapped.allocation in self._allocated:
                origin = Origin(operator.name, next(iter(operator.layouts), None), line)
                reuse = Reuse(self._allocated[mapped.allocation], time, mapped.size, mapped.layer, origin)
                self._calls.origins.reuses.append(reuse)
        elif event == "return":
            time, number = now(), self._sequence_nr()
            self._change_layer(None, time, number)
            self._log.leave(time, number)
            if type(result) in (tuple, list) and len(result) == len(self._map.results):
                self._note_results(result, time)

    def _change_layer(self, layer: str | None, time: int, number: int) -> None:
        if self._span and self._span.layer != layer:
            self._span.end, self._span.next_node = time, number
            self._calls.add(self._span)
            self._span = None
        if not self._span and layer is not None:
            self._span = LayerCall(time, time, layer, number, number)

    def _note_results(self, results: Any, time: int) -> None:
        with without_overrides():
            for result, value in zip(results, self._map.results, strict=True):
                for tensor in dense_tensors(result):
                    size = tensor.untyped_storage().nbytes()  # with the padding of its strides
                    shaped = value.layout._replace(size=size) if value.layout and value.layout.size <= size else None
                    origin = Origin(value.op, shaped, value.line or self._outer_line)
                    self._calls.origins.compiled_results.append(
                        CompiledResult(self._started, time, tensor.untyped_storage().data_ptr(), value.layer, origin)
                    )


def _address(value: Any) -> int:
    return next((tensor.data_ptr() for tensor in dense_tensors(value)), 0)

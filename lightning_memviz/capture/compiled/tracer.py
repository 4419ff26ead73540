"""Traces the generated code of one batch."""

import linecache
import weakref
from collections.abc import Hashable
from itertools import dropwhile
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
from lightning_memviz.model.origins import CompiledResult, Line, Origin, Reuse

_MAX_MAPS = 1024  # of one graph: `block.compile()` runs the same graph for every block
# They hold only text and numbers, and last as long as their graph's code.
_maps: weakref.WeakKeyDictionary[Any, dict[Hashable, CodeMap]] = weakref.WeakKeyDictionary()


class CompiledTracer:
    def __init__(self, calls: CallTracer, layers: Layers) -> None:
        self._calls = calls
        self._layers = layers
        self._classes = Classes(layers)
        self._weights_of: str | None = None
        self._weights: dict[int, tuple[str, ...]] = {}  # the layers of each parameter, by address
        self._forwards: dict[int, CodeMap] = {}  # by the number of the graph's autograd node
        self._followed: set[str] = set()  # the layers in which a graph ran that had a map
        self._missed: set[str] = set()
        calls.follow_generated_code(self._on_call)

    def regions_not_split(self) -> list[str]:
        """Returns the compiled layers that ran, and whose activations all go to one row."""
        ran = {"", *(span.layer for span in self._calls.spans if type(span) is LayerCall)}
        called_a_child = {parent_of(name) for name in ran if name}
        split: set[str] = set()
        for name in self._followed | called_a_child:
            split.update(lineage(name))
        unseen = [name for name in self._layers.compiled if name in ran and name not in split]
        return list(dict.fromkeys([*unseen, *sorted(self._missed)]))

    def _on_call(self, frame: FrameType, running: str) -> TraceFunction | None:
        try:
            call = generated_call(frame, may_read_variables=CAN_TRACE_LINES)
            if not call:
                return None
            code_map = self._map_of(frame, call, running)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise_if_from_a_signal(error)
            self._missed.add(running)
            return None
        self._followed.add(running)
        if code_map.is_forward:
            next_node = sequence_probe()()
            self._forwards[next_node - 1] = code_map
        frame.f_trace_lines = CAN_TRACE_LINES
        return _LineFollower(self._calls, code_map).on_event

    def _map_of(self, frame: FrameType, call: GeneratedCall, running: str) -> CodeMap:
        forward = None
        from_forward: tuple[Hashable, ...] | None = None
        weights: tuple[tuple[str, ...], ...] = ()
        if call.is_backward:
            forward = self._forwards[running_node_number()]
            from_forward = *forward.roots.values(), *forward.saved.values(), forward.weights, *forward.symbols.values()
        else:
            weights = self._layers_of(call.arguments, running)
        sizes = tuple(map(_dynamic_size, call.arguments))
        graph = call.graph_text or id(call.module)
        key = graph, running, weights, sizes, from_forward

        maps = _maps.setdefault(frame.f_code, {})
        if key in maps:
            return maps[key]
        if len(maps) >= _MAX_MAPS:
            maps.clear()
        if call.module is None:
            first = frame.f_code.co_firstlineno
            maps[key] = map_inductor_code(call.graph_text, call.code, first, weights, sizes, self._classes, forward)
        else:
            maps[key] = map_fx_graph(call.module, running, weights, sizes, self._layers.names, forward)
        return maps[key]

    def _layers_of(self, arguments: list[Any], running: str) -> tuple[tuple[str, ...], ...]:
        """Returns the layers that have each argument as a parameter.

        FSDP gathers parameters anew for each unit, so their addresses are read only now.
        """
        with without_overrides():
            if running != self._weights_of:
                self._read_weights(running)
            return tuple(self._weights.get(_address(each), ()) for each in arguments)

    def _read_weights(self, running: str) -> None:
        self._weights_of = running
        self._weights = {}
        # A layer and all within it follow one another in the list.
        for name, module in dropwhile(lambda each: not is_within(each[0], running), self._layers.modules):
            if not is_within(name, running):
                break
            for parameter in own_parameters(module).values():
                if address := _address(parameter):
                    self._weights[address] = (*self._weights.get(address, ()), name)


class _LineFollower:
    """A line follower traces one call of generated code."""

    def __init__(self, calls: CallTracer, code_map: CodeMap) -> None:
        self._calls = calls
        self._map = code_map
        self._log = calls.line_log()
        self._sequence_nr = sequence_probe()
        self._span: LayerCall | None = None
        self._started = now()
        self._log.enter(self._started, self._sequence_nr())
        outer, _ = self._log.place
        # Dynamo's own code for a function stands on the line of its `def`.
        is_a_call = outer and not linecache.getline(*outer).lstrip().startswith(("def ", "@"))
        self._outer_line: Line | None = None
        if is_a_call and not code_map.has_users_lines:
            self._outer_line = outer
        self._allocated: dict[int, int] = {}  # the time, by line

    def on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "line":
            mapped = self._map.lines.get(frame.f_lineno)
            if not mapped:
                return
            time = now()
            number = self._sequence_nr()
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
            time = now()
            number = self._sequence_nr()
            self._change_layer(None, time, number)
            self._log.leave(time, number)
            if type(result) in (tuple, list) and len(result) == len(self._map.results):
                self._note_results(result, time)

    def _change_layer(self, layer: str | None, time: int, number: int) -> None:
        if self._span and self._span.layer != layer:
            self._span.end = time
            self._span.next_node = number
            self._calls.add(self._span)
            self._span = None
        if not self._span and layer is not None:
            self._span = LayerCall(time, time, layer, number, number)

    def _note_results(self, results: Any, time: int) -> None:
        with without_overrides():
            for result, value in zip(results, self._map.results, strict=True):
                for tensor in dense_tensors(result):
                    storage = tensor.untyped_storage()
                    size = storage.nbytes()  # with the padding of its strides
                    shaped = None
                    if value.layout and value.layout.size <= size:
                        shaped = value.layout._replace(size=size)
                    origin = Origin(value.op, shaped, value.line or self._outer_line)
                    found = CompiledResult(self._started, time, storage.data_ptr(), value.layer, origin)
                    self._calls.origins.compiled_results.append(found)


def _dynamic_size(argument: Any) -> int | None:
    if type(argument) is int:
        return argument
    return None


def _address(value: Any) -> int:
    tensors = dense_tensors(value)
    if not tensors:
        return 0
    return tensors[0].data_ptr()

"""Reads a ``torch.profiler`` Chrome trace into a capture, through the same replay as a live batch."""

import re
from bisect import bisect_left
from collections import defaultdict
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture, Setup, Trace
from lightning_memviz.model.events import BackwardNode, DeviceEvents, Event, LayerCall, OptimizerStep, Recording, Span
from lightning_memviz.model.gaps import Gap, GapKind
from lightning_memviz.model.labels import HOST, TRAIN
from lightning_memviz.model.position import Position
from lightning_memviz.replay import replay

_DEVICE_TYPES = {0: HOST, 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}
_STEP = re.compile(r"ProfilerStep#(\d+)")
_NODE = "autograd::engine::evaluate_function"
_STACK_MODULE = "nn.Module: "  # with_stack=True
_LIGHTNING_MODULE = "[pl][module]"
_MAX_DEPTH = 100  # of nested modules. A name has all its ancestors in it, so their total length grows fast.
_AFTER_ALL_NODES = 2**62  # a sequence number that no autograd node has


class _ProfilerStep(NamedTuple):
    start: int
    end: int
    number: int


class _Module(NamedTuple):
    start: int
    end: int
    label: str


class _ForwardOperator(NamedTuple):
    """A forward operator has the number that the next autograd node will get."""

    time: int
    number: int


_TIME = attrgetter("time")
_START = attrgetter("start")


def is_trace(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("traceEvents"), list)


def to_capture(document: dict[str, Any], name: str) -> Capture:
    try:
        return _Reader(document).capture(name)
    except MemvizError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise MemvizError(f"the trace is damaged ({error!r})") from error


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._memory: dict[str, list[Event]] = defaultdict(list)
        self._steps: list[_ProfilerStep] = []
        self._spans: list[Span] = []
        self._modules: list[_Module] = []
        self._operators: list[_ForwardOperator] = []
        for event in document["traceEvents"]:
            if event.get("name") == "[memory]":
                self._read_memory(event)
            elif event.get("ph") == "X" and event.get("cat") not in ("kernel", "gpu_user_annotation"):
                self._read_span(event)

    def _read_memory(self, event: dict[str, Any]) -> None:
        args = event["args"]
        if "Bytes" in args and "Addr" not in args:
            raise MemvizError(
                "the trace is too old: its memory events have no addresses. Record it again with a newer torch"
            )
        kind = _DEVICE_TYPES.get(args["Device Type"], f"device{args['Device Type']}")
        device = HOST
        if kind != HOST:
            device = f"{kind}:{int(args['Device Id'])}"
        address = int(args["Addr"])
        size = int(args["Bytes"])
        total = int(args["Total Allocated"])
        reserved = None
        if device != HOST:
            reserved = int(args.get("Total Reserved", 0)) or None
        self._memory[device].append(Event(_ns(event["ts"]), address, size, reserved=reserved, total=total))

    def _read_span(self, event: dict[str, Any]) -> None:
        name = event["name"]
        start = _ns(event["ts"])
        end = start + _ns(event.get("dur", 0))
        args = event.get("args", {})
        number = _sequence_number(args)
        if name.startswith(_NODE):
            self._spans.append(BackwardNode(start, end, number))
        elif name.startswith("Optimizer.step#"):
            self._spans.append(OptimizerStep(start, end))
        elif name.startswith((_STACK_MODULE, _LIGHTNING_MODULE)):
            self._modules.append(_Module(start, end, name))
        elif step := _STEP.search(name):
            self._steps.append(_ProfilerStep(start, end, int(step[1])))
        elif number is not None and not args.get("Fwd thread id"):
            self._operators.append(_ForwardOperator(start, number))

    def capture(self, name: str) -> Capture:
        if not self._memory:
            raise MemvizError("the trace has no memory events: record it with profile_memory=True")
        for events in self._memory.values():
            events.sort(key=_TIME)
        spans = sorted(self._spans + self._module_spans(), key=_START)
        steps = self._step_ranges([span.start for span in spans[:1]])

        info = self._document.get("distributedInfo") or {}
        rank = int(info.get("rank", 0))
        world_size = max(int(info.get("world_size", 1)), rank + 1)
        capture = Capture(name, 0.0, rank, world_size, finished=True)
        capture.setup = self._setup(name)
        for index, step in enumerate(steps):
            recording = self._recording_of_step(steps, index, spans)
            if recording.devices:
                capture.traces.append(Trace(len(capture.traces), Position(TRAIN, step.number), replay(recording)))
        if not capture.traces:
            raise MemvizError("the trace has no memory events within its profiler steps")

        if self._modules:
            capture.note_gap(Gap(GapKind.PROFILER_TRACE))
        else:
            capture.note_gap(Gap(GapKind.PROFILER_TRACE_WITHOUT_LAYERS))
        return capture

    def _step_ranges(self, other_times: list[int]) -> list[_ProfilerStep]:
        times = sorted(event.time for event in chain.from_iterable(self._memory.values()))
        first = min([times[0], *other_times])
        steps = sorted(self._steps)
        if not steps:
            return [_ProfilerStep(first, times[-1] + 1, 0)]
        if any(bisect_left(times, start) < bisect_left(times, end) for start, end, _ in steps):
            return steps
        # With stacks, torch 2.5 shrinks each step's range to a sliver at its end.
        starts = [first, *(end for _, end, _ in steps)]
        return [_ProfilerStep(start, end, step) for start, (_, end, step) in zip(starts, steps, strict=False)]

    def _recording_of_step(self, steps: list[_ProfilerStep], index: int, spans: list[Span]) -> Recording:
        """Returns the recording of one step. A step lasts until the next one starts."""
        start, end, _ = steps[index]
        # Lightning's profiler ends a step after forward, so the steps on either side are needed to read this one.
        spans_from = steps[max(index - 1, 0)].start
        spans_until = end
        if index + 1 < len(steps):
            following = steps[index + 1]
            end = following.start
            spans_until = max(following.end, end)
        first = bisect_left(spans, spans_from, key=_START)
        last = bisect_left(spans, spans_until, key=_START)
        return self._recording(start, end, spans[first:last])

    def _recording(self, start: int, end: int, spans: list[Span]) -> Recording:
        layers = dict.fromkeys(span.layer for span in spans if type(span) is LayerCall)
        recording = Recording(start, list(layers), spans=spans)
        for device, events in self._memory.items():
            within = events[bisect_left(events, start, key=_TIME) : bisect_left(events, end, key=_TIME)]
            if within:
                peak_reserved = max(each.reserved or 0 for each in within)
                recording.devices[device] = DeviceEvents([*within], peak_reserved=peak_reserved or None)
        return recording

    def _module_spans(self) -> list[Span]:
        """Returns the calls of layers.

        Lightning's profiler gives the user's own names. Stacks give class names, to be joined into paths.
        """
        named = [module for module in self._modules if module.label.startswith(_LIGHTNING_MODULE)]
        self._operators.sort()
        spans: list[Span] = []
        around: list[LayerCall] = []
        for start, end, label in sorted(named or self._modules, key=lambda module: (module.start, -module.end)):
            while around and around[-1].end <= start:
                around.pop()
            if named:
                layer = label.partition(": ")[2]
            elif around:
                layer = f"{around[-1].layer}.{label.removeprefix(_STACK_MODULE)}"
            else:
                layer = label.removeprefix(_STACK_MODULE)
            if layer.count(".") >= _MAX_DEPTH:
                raise MemvizError(f"its modules are nested past the limit of {_MAX_DEPTH} levels")
            around.append(LayerCall(start, end, layer, self._next_node(start), self._next_node(end)))
            spans.append(around[-1])
        return spans

    def _next_node(self, time: int) -> int:
        following = bisect_left(self._operators, time, key=_TIME)
        if following == len(self._operators):
            return _AFTER_ALL_NODES
        return self._operators[following].number

    def _setup(self, name: str) -> Setup:
        setup = Setup(model=name, strategy="torch.profiler trace")
        setup.device = min(self._memory, key=lambda device: (device == HOST, -len(self._memory[device])))
        for properties in self._document.get("deviceProperties") or ():
            if f"cuda:{properties.get('id')}" == setup.device:
                setup.capacity_bytes = int(properties.get("totalGlobalMem", 0)) or None
        return setup


def _sequence_number(args: dict[str, Any]) -> int | None:
    number = int(args.get("Sequence number", -1))
    if number < 0:
        return None
    return number


def _ns(microseconds: float | str) -> int:
    if isinstance(microseconds, int):
        return microseconds * 1000
    return round(float(microseconds) * 1000)

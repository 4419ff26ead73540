"""Follows which layer and line are running, and chosen functions of torch's, through Python's trace function.

Nothing is registered on a module or on torch's global hooks, so compiled code and copies of the model never see us.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

import torch

from lightning_memviz.capture.clock import now
from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.lines import LineLog, TraceFunction
from lightning_memviz.capture.timer import Timer
from lightning_memviz.capture.torch_private import Functions
from lightning_memviz.capture.torch_private.autograd import WITHOUT_LAYERS, is_in_backward, sequence_probe
from lightning_memviz.capture.torch_private.dynamo import (
    COMPILE_START,
    hide_from_dynamo,
    on_compile_end,
    outside_dynamo,
)
from lightning_memviz.capture.torch_private.exporters import RECORD_A_GRAPH
from lightning_memviz.capture.torch_private.generated import is_generated
from lightning_memviz.capture.torch_private.modules import MODULE_CALL
from lightning_memviz.capture.torch_private.signs import arguments_of
from lightning_memviz.frames import is_model_code
from lightning_memviz.model.events import LayerCall, Span
from lightning_memviz.model.origins import Origins

OnReturn = Callable[[FrameType, Any], None]  # gets the frame and the result, which is None after an exception
OnCall = Callable[[FrameType], OnReturn | None]
Protect = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Code(IntEnum):
    FRAMEWORKS = 0
    MODELS = 1
    GENERATED = 2  # by torch.compile


class _Resumer:
    """A resumer stands in the place of a frame's trace function, until the frame is freed."""

    def __init__(self, resume: Callable[[], None]) -> None:
        self._resume = resume

    def __call__(self, *event: Any) -> None:
        pass

    def __del__(self) -> None:
        self._resume()


hide_from_dynamo(_Resumer.__call__)
hide_from_dynamo(_Resumer.__del__)


def _kind_of(frame: FrameType) -> _Code:
    if is_generated(frame):
        return _Code.GENERATED
    if is_model_code(frame):
        return _Code.MODELS
    return _Code.FRAMEWORKS


class CallTracer:
    """A call tracer follows Python's calls from ``start`` to ``stop``.

    A thread has one trace function and one profile function. If a debugger or coverage has the first, we take the
    second. We never replace anyone else's.

    Args:
        protect: Wraps each handler, so that no error of ours gets out of it.
        on_model_call: Gets the arguments of each outermost call of a layer.
    """

    running: "CallTracer | None" = None

    def __init__(self, layers: Layers, protect: Protect, on_model_call: Callable[[Any], None] | None = None) -> None:
        self.spans: list[Span] = []
        self.origins = Origins()
        self.missed_lines = False  # whether a batch had too many of them
        self.was_displaced = False  # whether calls were missed, as when another tool took our function
        self.is_resting = False  # within a function that calls no layer, or since an exception ended that
        # Autograd's threads keep their trace function after the run, so nothing that it holds may lead to the model.
        self._name_of = layers.name_of
        self._wrappers = layers.wrappers
        self._protect: Protect = lambda function: outside_dynamo(protect(function))
        self._on_model_call: Callable[[Any], None] | None = None
        if on_model_call:
            self._on_model_call = self._protect(on_model_call)
        self._handlers: dict[str, dict[str, OnCall]] = {}  # by function and module
        self._stopped = [False]  # a list, which the trace function reads faster than an attribute
        self._alert = [False]  # whether to stop, or to check on the batch
        self._timer: Timer | None = None
        self._thread = threading.get_ident()
        self._on_alert = self._protect(self._check_if_safe)
        self._check: Callable[[], None] = lambda: None
        self._own: Any = None  # the function on the thread that started us
        self._logs: dict[int, LineLog] = {}  # by thread
        self._on_generated: Callable[[FrameType, str], TraceFunction | None] = lambda frame, layer: None
        self._on_result: Callable[[FrameType, Any, int], None] = lambda frame, result, start: None
        self._after_compiling: list[Callable[[], None]] = []
        self.follow(COMPILE_START, self._pause_while_compiling)
        self._aside = [False]  # whether a tracer or an exporter of torch's is running
        for functions in RECORD_A_GRAPH:
            self.follow(functions, self._stand_aside)

    def follow(self, functions: Functions, handler: OnCall) -> None:
        def on_call(frame: FrameType) -> OnReturn | None:
            on_return = handler(frame)
            if on_return is None:
                return None
            return self._protect(on_return)

        for name in functions.names:
            by_module = self._handlers.setdefault(name, {})
            by_module.update(dict.fromkeys(functions.modules, self._protect(on_call)))

    def follow_as_span(self, functions: Functions, span_for: Callable[[FrameType, int], Span]) -> None:
        """Records each call of these functions as a span.

        ``span_for`` gets the frame and the time of a call. The span is ended when the call returns.
        """

        def on_call(frame: FrameType) -> OnReturn:
            span = span_for(frame, now())

            def on_return(frame: FrameType, result: Any) -> None:
                span.end = now()
                self.add(span)

            return on_return

        self.follow(functions, on_call)

    def follow_generated_code(self, handler: Callable[[FrameType, str], TraceFunction | None]) -> None:
        """Calls a handler at each call of generated code.

        The handler gets the frame and the running layer, and may return a trace function for that frame.
        """

        def on_call(frame: FrameType, layer: str) -> TraceFunction | None:
            function = handler(frame, layer)
            if function is None:
                return None
            return self._protect(function)

        self._on_generated = self._protect(on_call)

    def follow_results_without_graph(self, handler: Callable[[FrameType, Any, int], None]) -> None:
        """Calls a handler with the results that have no graph.

        The handler gets the frame, the result and the starting time of each layer that runs with gradients off.
        """
        self._on_result = self._protect(handler)

    def line_log(self) -> LineLog:
        """Returns the log of the calling thread."""
        thread = threading.get_ident()
        if thread not in self._logs:
            self._logs[thread] = LineLog(self._alert, self._on_alert)
        return self._logs[thread]

    def add(self, span: Span) -> None:
        self.spans.append(span)

    def start(self, check: Callable[[], None]) -> None:
        """Starts tracing this thread.

        ``check`` is called several times a second, on this thread and outside backward.
        """
        CallTracer.running = self
        self._check = check
        if sys.gettrace() is None:
            self._own = self._new_function(profile=False)
            self._timer = Timer(self._alert, outside_dynamo(self._on_line))
            self.line_log().adopt_running_frames()
            sys.settrace(self._own)
        elif sys.getprofile() is None:
            self._own = self._new_function(profile=True)
            self._timer = Timer(self._alert, None)
            sys.setprofile(self._own)
        else:
            self.was_displaced = True

    def adopt(self, call: FrameType) -> None:
        """Follows a call of a module that began just before ``start``."""
        if self._own is None or self._stopped[0]:
            return
        call.f_trace = self._own(call, "call", None) or call.f_trace

    def trace_this_thread(self) -> LineLog:
        """Traces a device thread of autograd's. The trace function removes itself at its first call after ``stop``."""
        if sys.gettrace() is None and not self._stopped[0]:
            sys.settrace(self._new_function(profile=False))
        return self.line_log()

    def stop(self, *, in_child: bool = False) -> None:
        if self._stopped[0]:
            return
        CallTracer.running = None
        if self._own is not None and sys.gettrace() is self._own:
            sys.settrace(None)
            # From Python 3.12 on, a trace function that is left on one thread slows down all threads.
            if sys.version_info >= (3, 12) and threading.gettrace() is None:
                threading.settrace_all_threads(None)
        elif self._own is not None and sys.getprofile() is self._own:
            sys.setprofile(None)
        elif not self.is_resting:
            self.was_displaced = True
        self._stopped[0] = True
        self._alert[0] = True
        self._aside[0] = False
        if self._timer and not in_child:  # its thread is gone there, and may have left a lock held
            self._timer.stop()
        while self._after_compiling:
            self._after_compiling.pop()()
        logs = self._logs.values()
        self._logs = {}
        self.missed_lines = any(log.overflowed for log in logs)
        self.origins.threads = [log.close() for log in logs]
        self._own = None
        self._on_model_call = None
        self._on_generated = lambda frame, layer: None
        self._on_result = lambda frame, result, start: None
        self._check = lambda: None
        self._handlers.clear()

    def forget(self) -> None:
        """Lets go of all that was recorded. Call it after ``stop``."""
        self.spans = []
        self.origins = Origins()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops tracing this thread for a while.

        All Python code is slower while it is traced, and that includes our own.
        """
        resume = self._pause()
        try:
            yield
        finally:
            resume()

    def _check_if_safe(self) -> None:
        if not self._stopped[0] and threading.get_ident() == self._thread and not is_in_backward():
            self._alert[0] = False
            self._check()

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> None:
        frame.f_trace = None
        self._on_alert()

    def _pause(self) -> Callable[[], None]:
        """Takes our trace function off the calling thread, and returns a function that puts it back."""
        function = sys.gettrace()
        if getattr(function, "stopped", None) is not self._stopped:
            return lambda: None
        sys.settrace(None)

        def resume() -> None:
            if sys.gettrace() is None:
                sys.settrace(function)

        return resume

    def _pause_while_compiling(self, frame: FrameType) -> None:
        pending = [self._pause()]

        def resume_once(*_: Any) -> None:
            if pending:
                resume = pending.pop()
                resume()

        cancel = on_compile_end(frame, resume_once)
        self._after_compiling.append(cancel)

    def _rest_during(self, frame: FrameType) -> _Resumer:
        """Stops tracing until this call ends.

        With no trace function, Python tells of no return. But it frees the frame, and what that holds.
        """
        resume = self._pause()
        thread = threading.get_ident()
        sequence_nr = sequence_probe()
        next_node = sequence_nr()
        self.is_resting = True

        def wake() -> None:
            if self._stopped[0] or threading.get_ident() != thread:
                return
            self.is_resting = False
            if sequence_nr() != next_node:  # an exception kept the frame while layers ran
                self.was_displaced = True
            resume()

        return _Resumer(self._protect(wake))

    def _stand_aside(self, frame: FrameType) -> OnReturn:
        """Ignores all calls until this one returns.

        We touch no tensor during this call. A tracer would record that, and name its values after our variables.
        """
        self._aside[0] = True
        return self._come_back

    def _come_back(self, frame: FrameType, result: Any) -> None:
        self._aside[0] = False

    def _new_function(self, *, profile: bool) -> Callable[..., Any]:
        """Returns the trace function, or the profile function, for one thread.

        It runs at every Python call. So it is one closure that calls no helper, and all that it reads is a local name.
        """
        alert = self._alert
        stopped = self._stopped
        aside = self._aside
        handlers = self._handlers
        name_of = self._name_of
        wrappers = self._wrappers
        module_call = MODULE_CALL

        on_alert = self._on_alert
        on_model_call = None
        if threading.get_ident() == self._thread:
            on_model_call = self._on_model_call
        rest_during = self._protect(self._rest_during)
        kind_of = self._protect(_kind_of)
        sequence_nr = sequence_probe()
        is_grad_enabled = torch.is_grad_enabled
        uninstall = sys.setprofile if profile else sys.settrace

        log = self.line_log()
        enter_layer = log.enter
        leave_layer = log.leave
        on_models_code = log.on_call

        kinds: dict[str, _Code] = {}  # by file
        layers: dict[int, tuple[int, int, int]] = {}  # by frame: the module's id, the time and the sequence number
        returns: dict[int, OnReturn] = {}  # by frame

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            if aside[0]:
                return None
            code = frame.f_code
            name = code.co_name

            # A layer is called.
            if name == module_call and not stopped[0]:
                module = id(frame.f_locals.get("self"))
                if module in name_of:
                    if on_model_call and not layers:
                        on_model_call(arguments_of(frame))
                    time = now()
                    number = sequence_nr()
                    layers[id(frame)] = module, time, number
                    enter_layer(time, number)
                    if not profile:
                        frame.f_trace_lines = False
                    return on_return

            # A function is called that runs much Python and no layer.
            if name in WITHOUT_LAYERS and not profile and str(frame.f_globals.get("__name__")).startswith("torch."):
                if stopped[0]:
                    return None
                return rest_during(frame)

            # A function is called that we follow.
            if name in handlers:
                handler = handlers[name].get(frame.f_globals.get("__name__", ""))
                if handler:
                    then = handler(frame)
                    if then:
                        returns[id(frame)] = then
                        if not profile:
                            frame.f_trace_lines = False
                        return on_return

            # Any other code is followed line by line, unless it is a framework's.
            if alert[0]:
                if stopped[0]:
                    uninstall(None)
                else:
                    on_alert()
            kind = kinds.get(code.co_filename)
            if kind is None:
                kind = kinds[code.co_filename] = kind_of(frame)
            if not kind or profile:  # FRAMEWORKS is zero
                return None
            if kind is _Code.MODELS:
                return on_models_code(frame)
            running_module, _, _ = next(reversed(layers.values()), (0, 0, 0))
            return self._on_generated(frame, name_of.get(running_module, ""))

        def on_return(frame: FrameType, event: str, result: Any) -> Any:
            if event != "return" or stopped[0]:
                return on_return
            if layer := layers.pop(id(frame), None):
                module, start, first = layer
                call = LayerCall(start, now(), name_of[module], first, sequence_nr(), module in wrappers)
                self.spans.append(call)
                leave_layer(call.end, call.next_node)
                if not is_grad_enabled():
                    call.has_gradients_off = True
                    self._on_result(frame, result, start)
            elif then := returns.pop(id(frame), None):
                then(frame, result)
            return None

        def on_any_event(frame: FrameType, event: str, arg: Any) -> None:
            if event == "call":
                on_call(frame, event, arg)
            elif event == "return":
                on_return(frame, event, arg)
            elif alert[0]:
                on_alert()

        for function in (on_call, on_return, on_any_event):
            hide_from_dynamo(function)
            vars(function)["stopped"] = stopped  # marks it as this tracer's
        if profile:
            return on_any_event
        return on_call


def _stop_in_child() -> None:
    """Stops tracing in a forked child.

    A DataLoader worker would inherit the trace function, and run slower for as long as it lives.
    """
    if CallTracer.running:
        CallTracer.running.stop(in_child=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)

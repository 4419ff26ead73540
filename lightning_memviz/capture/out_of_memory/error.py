"""Reads an out-of-memory exception, and the stack at that time."""

import re
import threading
import traceback
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.scan.walker import node_of
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.frames import is_frameworks, is_installed, is_model_code, package_of, running_frames, variables
from lightning_memviz.model.failure import FailedAllocation
from lightning_memviz.model.labels import HOST, STEP_METHODS
from lightning_memviz.model.quoting import quote_line
from lightning_memviz.model.units import parse_size

_HOST_MESSAGES = ("can't allocate memory", "not enough memory", "std::bad_alloc")
_DEVICE_MESSAGES = (
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_REQUEST = re.compile(r"(?:(?:[Tt]ried|Unable) to allocate|Requested(?: size)? *:) (\d+(?:\.\d*)? (?:bytes|[KMGT]iB))")
_DEVICE_INDEX = re.compile(r"\b(?:GPU|on device) (\d+)")
_MAX_CAUSES = 8  # a chain of exceptions can be a cycle

Stack = list[tuple[FrameType, int]]  # each frame with its line, the outermost first


class _Line(NamedTuple):
    file: str
    number: int


def out_of_memory_in(exception: BaseException) -> BaseException | None:
    """Returns the failed allocation that this exception is, or that was being handled when it was raised."""
    cause: BaseException | None = exception
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            return cause
        if isinstance(cause, RuntimeError) and any(text in str(cause) for text in _HOST_MESSAGES + _DEVICE_MESSAGES):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def read_message(error: BaseException, device: torch.device) -> FailedAllocation:
    """Reads the device and the size from an error. The failure is on ``device``, unless the message names another."""
    message = str(error)
    size = None
    if request := _REQUEST.search(message):
        size = parse_size(request[1])
    if isinstance(error, MemoryError) or any(text in message for text in _HOST_MESSAGES):
        return FailedAllocation(HOST, size)
    index = _DEVICE_INDEX.search(message)
    if not index:
        return FailedAllocation(str(device), size)
    kind = "cuda" if device.type == HOST else device.type
    return FailedAllocation(f"{kind}:{index[1]}", size)


def stack_of(exception: BaseException, cause: BaseException) -> Stack:
    """Returns the stack down to the failed allocation. The cause's own traceback begins only where it was caught."""
    outer = list(traceback.walk_tb(exception.__traceback__))
    inner = list(traceback.walk_tb(cause.__traceback__))
    inner_frames = {frame for frame, _ in inner}
    return [(frame, line) for frame, line in outer if frame not in inner_frames] + inner


def current_stack(training_thread: int) -> Stack:
    """Returns the running stack.

    On CUDA, backward has a thread of its own. The stack of the thread that waits for it comes first.
    """
    frames = running_frames()
    if training_thread != threading.get_ident():
        frames += running_frames(training_thread)
    return [(frame, frame.f_lineno) for frame in reversed(frames)]


def failed_variables(exception: BaseException | None) -> list[Any]:
    if not exception:
        return []
    cause = out_of_memory_in(exception)
    if not cause:
        return []
    with without_overrides():
        return local_values(stack_of(exception, cause))


def locate(failure: FailedAllocation, frames: Stack, layers: Layers) -> FailedAllocation:
    layer = _innermost_layer(frames, layers)
    phase = _phase([frame for frame, _ in frames], layer is not None)
    # Under Lightning the LightningModule is on the stack in every phase, which says nothing of where backward was.
    if phase != "forward" and not layer:
        layer = None
    return replace(failure, phase=phase, layer=layer, source=_source(frames), hook=_hook(frames))


def local_values(frames: Stack) -> list[Any]:
    """Returns the variables of the failed calls. Their tensors and graphs are the batch's activations."""
    values: list[Any] = []
    in_step = False  # the script's own variables, further out, count only if they have a graph
    for frame, _ in frames:
        if is_frameworks(frame):
            in_step = True
        for value in variables(frame).values():
            if issubclass(type(value), torch.Tensor):
                if in_step or node_of(value):
                    values.append(value)
            elif in_step and issubclass(type(value), list | tuple | dict):
                values.append(value)
    return values


def _innermost_layer(frames: Stack, layers: Layers) -> str | None:
    for frame, _ in reversed(frames):
        module = id(variables(frame).get("self"))
        if module in layers.name_of:
            return layers.name_of[module]
    return None


def _hook(frames: Stack) -> str:
    """Returns Lightning's innermost hook: a step, an ``on_`` method, or a user's method that Lightning called."""
    for frame, _ in reversed(frames):
        name = frame.f_code.co_name
        is_overridden = is_model_code(frame) and frame.f_back is not None and "lightning" in package_of(frame.f_back)
        if name in STEP_METHODS or name.startswith("on_") or is_overridden:
            owner = variables(frame).get("self")
            if owner is not None:
                return f"{type(owner).__name__}.{name}"
    return ""


def _phase(frames: list[FrameType], in_module: bool) -> str:
    calls = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]
    if any(module == "torch.autograd" and function in ("backward", "grad") for module, function in calls):
        return "backward"
    # Lightning runs forward inside the optimizer's step, so the innermost sign decides.
    for module, function in reversed(calls):
        if function in STEP_METHODS or (function == "forward" and in_module):
            return "forward"
        if function in ("on_before_backward", "on_after_backward"):
            return "backward"
        if module.startswith("torch.optim") or function in ("optimizer_step", "clip_gradients"):
            return "optimizer"
    return "other"


def _source(frames: Stack) -> str:
    """Returns the innermost line of the user's own code, or else of any library but torch and Lightning."""
    candidates = []
    for frame, line in (*reversed(frames), *_callers(frames)):
        if not is_frameworks(frame):
            candidates.append(_Line(frame.f_code.co_filename, line))
    if not candidates:
        return ""
    users_own = [each for each in candidates if not is_installed(each.file)]
    file, line = (users_own or candidates)[0]
    return f"{file}:{line}: {quote_line(file, line)}".removesuffix(": ")


def _callers(frames: Stack) -> Stack:
    """Returns the frames that led to the outermost one, with the innermost first."""
    if not frames:
        return []
    outermost, _ = frames[0]
    if not outermost.f_back:
        return []
    return list(traceback.walk_stack(outermost.f_back))

"""What an out-of-memory exception and its traceback tell."""

import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from lightning_memviz.capture.frames import is_installed, variables
from lightning_memviz.capture.layers import STEP_METHODS, Layers
from lightning_memviz.events import Failure
from lightning_memviz.records import HOST
from lightning_memviz.units import parse_size

_HOST_MESSAGES = ("can't allocate memory", "not enough memory", "std::bad_alloc")
_DEVICE_MESSAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
_REQUEST = re.compile(r"(?:[Tt]ried|Unable) to allocate (\d+(?:\.\d*)? (?:bytes|[KMGT]iB))")
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_memviz")


def out_of_memory_in(exception: BaseException) -> BaseException | None:
    """The failed allocation that this exception is, or was raised from."""
    cause: BaseException | None = exception
    for _ in range(8):
        if cause is None:
            break
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            return cause
        if isinstance(cause, RuntimeError) and any(text in str(cause) for text in _HOST_MESSAGES + _DEVICE_MESSAGES):
            return cause
        cause = cause.__cause__
    return None


def read_failure(error: BaseException, layers: Layers, device: torch.device) -> Failure:
    message = str(error)
    on_host = isinstance(error, MemoryError) or any(text in message for text in _HOST_MESSAGES)
    request = _REQUEST.search(message)
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = (layers.name_of.get(id(variables(frame).get("self"))) for frame, _ in reversed(frames))
    layer = next((name for name in modules if name is not None), None)
    phase = _phase([frame for frame, _ in frames], layer is not None)
    # Under Lightning the LightningModule is on the stack in every phase, which says nothing of where backward was.
    if phase != "forward" and not layer:
        layer = None
    return Failure(
        device=HOST if on_host else str(device),
        requested=parse_size(request[1]) if request else None,
        phase=phase,
        layer=layer,
        source=_source(frames),
    )


def local_values(error: BaseException) -> list[Any]:
    """The variables of the failed calls. Their tensors and graphs are the batch's activations."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = (value for frame in frames for value in variables(frame).values())
    return [value for value in values if issubclass(type(value), torch.Tensor | list | tuple | dict)]


def _phase(frames: list[FrameType], in_module: bool) -> str:
    places = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]
    if any(module == "torch.autograd" and function in ("backward", "grad") for module, function in places):
        return "backward"
    # Lightning runs forward inside the optimizer's step, so the innermost sign decides.
    for module, function in reversed(places):
        if function in STEP_METHODS or (function == "forward" and in_module):
            return "forward"
        if module.startswith("torch.optim") or function in ("optimizer_step", "clip_gradients"):
            return "optimizer"
    return "other"


def _source(frames: list[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's own code; failing that, of any library but torch and Lightning."""
    candidates = [
        (frame.f_code.co_filename, line)
        for frame, line in (*reversed(frames), *_callers(frames))
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS
    ]
    for file, line in sorted(candidates, key=lambda place: is_installed(place[0])):
        return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
    return ""


def _callers(frames: list[tuple[FrameType, int]]) -> Iterator[tuple[FrameType, int]]:
    if frames and frames[0][0].f_back:
        yield from traceback.walk_stack(frames[0][0].f_back)

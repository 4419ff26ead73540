"""Recognizes compiled code, and keeps our own code from being compiled."""

import functools
import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_memviz import patching
from lightning_memviz.capture.torch_private import C, Functions
from lightning_memviz.guard import Guard

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_compile_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    """Tells whether ``module.compile()`` has compiled it, or Lightning has from a compiled LightningModule."""
    state = module.__dict__
    return state.get("_compiled_call_impl") is not None or state.get("_compiler_ctx") is not None


def is_compiled_function(function: Any) -> bool:
    marks = getattr(getattr(function, "__func__", function), "__dict__", ())
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo out of a function. Dynamo is slow to import, and until it is imported nothing is compiled."""
    disabled = functools.cache(functools.partial(torch.compiler.disable, function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it would warn of the cache
            return torch.compiler.disable(function)(*args, **kwargs)
        if "torch._dynamo" in sys.modules:
            return disabled()(*args, **kwargs)
        return function(*args, **kwargs)

    hide_from_dynamo(call)
    return call  # type: ignore[return-value]


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Hides a function that Python calls while compiled code is running. Dynamo would compile it too."""
    _skip(function.__code__)


def _skip(code: types.CodeType) -> None:
    frames = C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(code)


def hide_patches_from_dynamo() -> None:
    """Hides the functions that relay our patches.

    All patches share a few functions, which Dynamo would compile again for each target.
    """
    for code in (*patching.relaying_code(), Guard.run.__code__):
        _skip(code)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that is hidden as by ``hide_from_dynamo``, together with all that it calls."""
    set_eval_frame = C._dynamo.eval_frame.set_eval_frame

    def call(*args: Any) -> Any:
        before = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(before)

    hide_from_dynamo(call)
    return call


COMPILE_START = Functions(("torch._dynamo.callback",), ("run_start_callbacks",))


def on_compile_end(start: FrameType, callback: Callable[..., None]) -> Callable[[], None]:
    """Adds a callback, given the frame of ``COMPILE_START``. Returns a function that takes it away again."""
    callbacks = start.f_locals["self"].end_callbacks
    callbacks.append(callback)

    def cancel() -> None:
        if callback in callbacks:
            callbacks.remove(callback)

    return cancel

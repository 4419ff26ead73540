"""Lists what the user's hooks on a module can keep: their objects, and the variables that they close over."""

import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_memviz.capture.torch_private.modules import hooks_of
from lightning_memviz.frames import is_frameworks_module


def kept_by_hooks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields each value with a name such as ``forward_hook`` or ``forward_hook.outputs``."""
    for name, hook in hooks_of(module):
        if type(hook) is functools.partial:
            if not _is_frameworks(hook.func):
                yield f"{name}.args", (hook.args, hook.keywords)
            hook = hook.func
        if _is_frameworks(hook):
            continue
        if type(hook) is types.MethodType:
            yield name, hook.__self__
        elif type(hook) is types.FunctionType:
            for variable, cell in zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True):
                try:
                    yield f"{name}.{variable}", cell.cell_contents
                except ValueError:  # it has no value yet
                    continue
        else:
            yield name, hook


def _is_frameworks(hook: Any) -> bool:
    function = hook
    if type(hook) is types.MethodType:
        function = hook.__func__
    if type(function) is types.FunctionType:
        return is_frameworks_module(function.__module__)
    return is_frameworks_module(type.__getattribute__(type(hook), "__module__"))

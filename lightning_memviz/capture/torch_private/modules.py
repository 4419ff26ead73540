"""Reads what a module holds."""

from typing import Any

from torch import nn

MODULE_CALL = "_wrapped_call_impl"
MODULE_INTERNALS = frozenset(vars(nn.Module()))
WRAPPER_STATE = "__composable_api"  # begins the attributes that fully_shard puts on a module
_WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
_ALIASED_CHILD = "_original_module"  # Fabric's second reference to the module that it wraps


def child_modules(module: nn.Module) -> Any:
    return module._modules


def own_parameters(module: nn.Module) -> Any:
    return module._parameters


def own_buffers(module: nn.Module) -> Any:
    return module._buffers


def hooks_of(module: nn.Module) -> list[tuple[str, Any]]:
    if not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks):
        return []
    found = []
    for kind in ("forward_hook", "forward_pre_hook", "backward_hook"):
        for hook in list(vars(module)[f"_{kind}s"].values()):
            found.append((kind, hook))
    return found


def module_contents(state: Any) -> list[Any]:
    """Returns the dicts of parameters, buffers and children in a module's ``__dict__``."""
    found = (state.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [held for held in found if issubclass(type(held), dict)]


def is_wrapper_child(name: str) -> bool:
    """Tells whether this child's name was made up by a wrapper, and so is no part of the user's path."""
    return name in _WRAPPED_CHILDREN or name == _ALIASED_CHILD

"""The autograd engine and its graphs."""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_memviz.capture.class_cache import cache_by_class
from lightning_memviz.capture.torch_private import C, Functions
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.guard import raise_if_from_a_signal

# Newer torch frees a node by recursion once Python has seen it. A chain of about 50,000 then overflows the stack.
MAX_VISITED_NODES = 20_000
_RESULT = "_raw_saved_result"
# A slot has the name of the operator's argument or result. These are the usual names of arguments.
_ARGUMENTS = frozenset(
    f"_raw_saved_{name}"
    for names in (
        ("self", "other", "input", "weight", "bias", "mat1", "mat2", "batch1", "batch2", "tensor1", "tensor2"),
        ("query", "key", "value", "attn_bias", "attn_mask", "mask", "condition", "target", "index", "exponent"),
    )
    for name in names
)

RUN_BACKWARD = Functions(("torch.autograd.graph",), ("_engine_run_backward",))


def backward_roots(call: FrameType) -> list[Any]:
    """The nodes at which a call of ``RUN_BACKWARD`` starts."""
    with without_overrides():
        return [root.grad_fn if isinstance(root, Tensor) else root.node for root in call.f_locals["t_outputs"]]


def backward_creates_graph(call: FrameType) -> bool:
    arguments = call.f_locals
    return bool(arguments["args"][2] if len(arguments["args"]) > 2 else arguments["kwargs"].get("create_graph"))


def backward_fills_gradients(call: FrameType) -> bool:
    """False for ``torch.autograd.grad``, which returns them."""
    return bool(call.f_locals["kwargs"].get("accumulate_grad", True))


def function_of(kind: type) -> type | None:
    """The autograd function whose ``ctx`` has that class."""
    found: type | None = type.__getattribute__(kind, "__dict__").get("_forward_cls")
    return found if issubclass(kind, C._FunctionBase) else None


def rows_looked_up(node: Any) -> int | None:
    """If it is the node of an embedding whose gradient is dense."""
    if type(node).__name__ != "EmbeddingBackward0" or node._saved_sparse:
        return None
    return math.prod(results_of(node)[0].shape[:-1])


def compiles_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


OPTIMIZER_STEP = Functions(("torch.optim.optimizer",), ("wrapper",))  # around the step of every optimizer
# These call no layer and run a lot of Python: an update's arithmetic, and DTensor's choice of shards.
WITHOUT_LAYERS = {"propagate_op_sharding_non_cached"} | {
    f"{kind}_{name}"
    for kind in ("_single_tensor", "_multi_tensor", "_fused")
    for name in ("adam", "adamw", "sgd", "adagrad", "adafactor", "rmsprop", "radam", "nadam", "adamax", "adadelta")
}


def optimizer_arguments(call: FrameType) -> tuple[Any, Any]:
    """The optimizer and the closure, or None for each, in a call of ``OPTIMIZER_STEP``."""
    arguments = iter(call.f_locals.get("args", ()))
    return next(arguments, None), next(arguments, None) or call.f_locals.get("kwargs", {}).get("closure")


def is_in_backward() -> bool:
    return bool(C._current_graph_task_id() != -1)


def running_node_number() -> int:
    return sequence_nr_of(C._current_autograd_node())


def sequence_probe() -> Callable[[], int]:
    """A function that gives the number of the calling thread's next autograd node."""
    probe: Callable[[], int] = C._autograd._get_sequence_nr
    return probe


def sequence_nr_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def results_of(node: Any) -> list[Any]:
    """Objects with the ``shape`` and the ``dtype`` of each result of the operator that made the node."""
    return getattr(node, "_input_metadata", [])


def reference_to_node(hook: RemovableHandle) -> weakref.ref[Any]:
    """A node takes no weak reference, but its dict of hooks does. That lives as long as the node, even when empty."""
    reference: weakref.ref[Any] = hook.hooks_dict_ref
    return reference


def accumulates_gradient(node: Any) -> bool:
    return type(node) is C._functions.AccumulateGrad


def is_referred_to(node: Any) -> bool:
    """Whether Python code has the tensor whose gradient this node accumulates."""
    return sys.getrefcount(node.variable) > _references_of_a_graph()


@functools.cache
def _references_of_a_graph() -> int:
    with torch.enable_grad():
        node: Any = torch.empty(0, device="cpu", requires_grad=True).clone().grad_fn
    return sys.getrefcount(node.next_functions[0][0].variable)


def saved_by(node: Any) -> list[Any]:
    """What an autograd node keeps for backward: a tensor, a hook's packed form, or None for each slot."""
    return _saved_in(node, _saved_slots(type(node)))


def kept_on_context(node: Any) -> list[Any]:
    """The attributes that an autograd function has given its ``ctx``."""
    return list(vars(node).values()) if issubclass(type(node), C._FunctionBase) else []


def saved_in_groups(node: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """The same, divided into the operator's arguments, its own result, and all else that it made."""
    arguments, result, others = _grouped_slots(type(node))
    return (
        arguments and _saved_in(node, arguments),
        result and _saved_in(node, result),
        others and _saved_in(node, others),
    )


@cache_by_class
def _grouped_slots(kind: Any) -> list[list[str]]:
    slots = _saved_slots(kind)
    groups = (_ARGUMENTS, {_RESULT}, set(slots) - _ARGUMENTS - {_RESULT})
    return [[name for name in slots if name in group] for group in groups]


def _saved_in(node: Any, slots: list[str]) -> list[Any]:
    saved: list[Any] = []
    for name in slots:
        try:
            raw = getattr(node, name)
            if hasattr(C._autograd.SavedTensor, "data"):
                saved += [slot.data for slot in raw] if type(raw) is tuple else [raw.data]
            else:
                # Inside a trace function, Python would not call the profile function that it needs.
                saved += sys.call_tracing(_unpack_without_hooks, (node, name))
        except RuntimeError as error:  # backward has freed it
            raise_if_from_a_signal(error)
            saved.append(None)
    return saved


@cache_by_class
def _saved_slots(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


class _HookCalled(Exception):
    pass


def _unpack_without_hooks(node: Any, raw_name: str) -> list[Any]:
    """Older torch shows a saved tensor only by unpacking it, which could rerun a checkpoint. Stop any such call."""

    def refuse(frame: Any, event: str, arg: Any) -> None:
        if event == "call":
            raise _HookCalled

    if sys.getprofile() is not None:
        return []
    name = "saved_tensors" if raw_name == "_raw_saved_tensors" else raw_name.removeprefix("_raw")
    sys.setprofile(refuse)
    try:
        value = getattr(node, name)
    except _HookCalled:
        return []
    finally:
        sys.setprofile(None)
    return list(value) if type(value) is tuple else [value]

"""The plan of an FX graph that runs as Python, as with ``aot_eager``. Each of its nodes names its module."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from lightning_memviz.capture.compiled.plan import Plan, Step
from lightning_memviz.capture.frames import is_frameworks_file
from lightning_memviz.capture.layouts import layout
from lightning_memviz.capture.torch_private.generated import nodes_by_line
from lightning_memviz.capture.torch_private.modules import is_wrapper_child
from lightning_memviz.model.names import common_parent, joined, lineage
from lightning_memviz.model.origins import Layout, Line, Operator

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_VARIABLE = re.compile(r"^(?:getattr\()*(?:L\['args'\]\[\d+\]|[LG]\['[^']*'\])|slice\([^)]*\)|\b_modules\b")


def fx_plan(
    module: Any, running: str, weights: Sequence[Sequence[str]], names: Collection[str], forward: Plan | None
) -> Plan:
    """
    Args:
        running: The layer that called the graph.
        weights: For each argument, the layers that have it as a parameter.
        names: Those of all layers.
        forward: For a backward graph, the plan of its forward.
    """
    nodes = nodes_by_line(module)
    paths = {number: _module_paths(node) for number, node in nodes.items()}
    if forward:
        root = forward.root
    else:  # a compiled function may get the module as an argument, and then only the weights tell which it is
        weighted, innermost = {layers[0] for layers in weights if layers}, {each[0] for each in paths.values() if each}
        roots = [running, *lineage(common_parent(weighted))]
        root = max(roots, key=lambda root: len(weighted & {joined(root, path) for path in innermost}))

    plan = Plan(root=root, is_forward=any(node.name.startswith("primals") for node in module.graph.nodes))
    for number, node in nodes.items():
        layer = next((name for path in paths[number] if (name := joined(root, path)) in names), None)
        # Only AOTAutograd's graphs have values. In Dynamo's own, autograd sees each operator as usual.
        op = str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")
        operator = Operator(op, _layouts(node.meta["val"])) if "val" in node.meta else None
        plan.steps[number] = Step(layer, (_line_of(node), operator))
    return plan


def _module_paths(node: Any) -> list[str]:
    """The innermost comes first. ``L['self']._modules['blocks'][0]`` becomes ``blocks.0``."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    words = (re.findall(r"[^][.,()'\s]+", _VARIABLE.sub("", path)) for path, _ in reversed(stack.values()))
    return [".".join(word for word in each if not is_wrapper_child(word)) for each in words]


def _line_of(node: Any) -> Line | None:
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    return next(((file, int(number)) for file, number in frames if not is_frameworks_file(file)), None)


def _layouts(value: Any) -> list[Layout]:
    tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]
    return [layout(each.shape, each.dtype) for each in tensors if all(type(size) is int for size in each.shape)]

"""The map of an FX graph that runs as Python, as with ``aot_eager``. Each of its nodes names its module."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_memviz.capture.compiled.code_map import CodeLine, CodeMap
from lightning_memviz.capture.compiled.shapes import numbers_in
from lightning_memviz.capture.layouts import PRODUCTS, RESHAPES, layout
from lightning_memviz.capture.torch_private.generated import nodes_by_line
from lightning_memviz.capture.torch_private.modules import is_wrapper_child
from lightning_memviz.frames import is_frameworks_file
from lightning_memviz.model.names import joined
from lightning_memviz.model.origins import Layout, Line, Operator

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_VARIABLE = re.compile(r"L\['args'\]\[\d+\]|[LG]\['[^']*'\]")
_NO_PART_OF_A_NAME = re.compile(r"\bgetattr\(|slice\([^)]*\)|\b_modules\b")


class _Path(NamedTuple):
    variable: str
    layer: str  # below the module in that variable


def map_fx_graph(
    module: Any,
    running: str,
    weights: Sequence[Sequence[str]],
    sizes: Sequence[int | None],
    names: Collection[str],
    forward: CodeMap | None,
) -> CodeMap:
    """
    Args:
        running: The layer that called the graph.
        weights: For each argument, the layers that have it as a parameter.
        sizes: For each argument, its value if it is a dynamic size.
        names: Those of all layers.
        forward: For a backward graph, the map of its forward.
    """
    nodes = nodes_by_line(module)
    roots = forward.roots if forward else _roots(module, nodes.values(), running, weights)
    code_map = CodeMap(roots=roots, is_forward=any(node.name.startswith("primals") for node in module.graph.nodes))
    given = zip(module.graph.find_nodes(op="placeholder"), sizes, strict=False)
    code_map.symbols = {str(node.meta.get("val")): size for node, size in given if size is not None}
    code_map.symbols |= forward.symbols if forward else {}
    for number, node in nodes.items():
        layers = (joined(roots[path.variable], path.layer) for path in _module_paths(node) if path.variable in roots)
        layer = next((name for name in layers if name in names), None)
        # Only AOTAutograd's graphs have values. In Dynamo's own, autograd sees each operator as usual.
        op, users = _op_of(node), list(node.users)
        shaped = users[0] if op in PRODUCTS and users and _op_of(users[0]) in RESHAPES else node
        operator = Operator(op, _layouts(shaped.meta.get("val"), code_map.symbols)) if "val" in node.meta else None
        code_map.lines[number] = CodeLine(layer, (_line_of(node), operator))
    code_map.has_users_lines = any(each.place[0] for each in code_map.lines.values())
    return code_map


def _roots(module: Any, nodes: Iterable[Any], running: str, weights: Sequence[Sequence[str]]) -> dict[str, str]:
    """A compiled function may get modules as arguments, and then only their weights tell which they are."""
    layers_of = dict(zip(module.graph.find_nodes(op="placeholder"), weights, strict=False))
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for node in nodes:
        for variable, path in _module_paths(node)[:1]:
            layers = (layer for each in node.all_input_nodes for layer in layers_of.get(each, ()))
            fitting = (layer for layer in layers if not path or f".{layer}".endswith(f".{path}"))
            votes[variable].update(layer.removesuffix(path).removesuffix(".") for layer in fitting)
    roots = {variable: found.most_common(1)[0][0] for variable, found in votes.items() if found}
    return roots or dict.fromkeys(votes if len(votes) == 1 else (), running)


def _module_paths(node: Any) -> list[_Path]:
    """The innermost comes first. ``L['self']._modules['blocks'][0]`` is ``blocks.0`` in ``L['self']``."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = []
    for text, _ in reversed(stack.values()):
        variable = found[0] if (found := _VARIABLE.search(text)) else ""
        words = re.findall(r"[^][.,()'\s]+", _NO_PART_OF_A_NAME.sub("", text.replace(variable, "", 1)))
        paths.append(_Path(variable, ".".join(word for word in words if not is_wrapper_child(word))))
    return paths


def _op_of(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")


def _line_of(node: Any) -> Line | None:
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    return next(((file, int(number)) for file, number in frames if not is_frameworks_file(file)), None)


def _layouts(value: Any, symbols: Mapping[str, int]) -> list[Layout]:
    tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]
    shapes = (numbers_in(",".join(map(str, each.shape)), symbols) for each in tensors)
    return [layout(shape, each.dtype) for shape, each in zip(shapes, tensors, strict=True) if shape is not None]

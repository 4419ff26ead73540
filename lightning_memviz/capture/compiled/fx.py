"""Maps an FX graph that runs as Python, as with ``aot_eager``. Each of its nodes names its module."""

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
    """Returns the layer, operator and source line that each line of a graph's code stands for.

    Args:
        running: The layer that called the graph.
        weights: For each argument, the layers that have it as a parameter.
        sizes: For each argument, its value if it is a dynamic size.
        names: The names of all layers.
        forward: For a backward graph, the map of its forward.
    """
    nodes = nodes_by_line(module)
    code_map = CodeMap(is_forward=any(node.name.startswith("primals") for node in module.graph.nodes))
    given = zip(module.graph.find_nodes(op="placeholder"), sizes, strict=False)
    code_map.symbols = {str(node.meta.get("val")): size for node, size in given if size is not None}
    if forward:
        code_map.roots = forward.roots
        code_map.symbols |= forward.symbols
    else:
        code_map.roots = _roots(module, nodes.values(), running, weights)
    for number, node in nodes.items():
        place = _line_of(node), _operator_of(node, code_map.symbols)
        code_map.lines[number] = CodeLine(_layer_of(node, code_map.roots, names), place)
    code_map.has_users_lines = any(each.place[0] for each in code_map.lines.values())
    return code_map


def _layer_of(node: Any, roots: Mapping[str, str], names: Collection[str]) -> str | None:
    for path in _module_paths(node):
        if path.variable in roots:
            layer = joined(roots[path.variable], path.layer)
            if layer in names:
                return layer
    return None


def _operator_of(node: Any, symbols: Mapping[str, int]) -> Operator | None:
    """Returns a node's operator, with the layouts of its results.

    Only AOTAutograd's graphs have values. In Dynamo's own, autograd sees each operator as usual.
    """
    if "val" not in node.meta:
        return None
    op = _op_of(node)
    users = list(node.users)
    shaped = node
    if op in PRODUCTS and users and _op_of(users[0]) in RESHAPES:
        shaped = users[0]
    return Operator(op, _layouts(shaped.meta.get("val"), symbols))


def _roots(module: Any, nodes: Iterable[Any], running: str, weights: Sequence[Sequence[str]]) -> dict[str, str]:
    """Returns the layer that each variable of the graph holds.

    A compiled function may get modules as arguments, and then only their weights tell which they are.
    """
    layers_of = dict(zip(module.graph.find_nodes(op="placeholder"), weights, strict=False))
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for node in nodes:
        paths = _module_paths(node)
        if not paths:
            continue
        variable, path = paths[0]
        of_variable = votes[variable]
        for each in node.all_input_nodes:
            for layer in layers_of.get(each, ()):
                if not path or f".{layer}".endswith(f".{path}"):
                    of_variable[layer.removesuffix(path).removesuffix(".")] += 1
    roots = {}
    for variable, counts in votes.items():
        if counts:
            roots[variable], _ = counts.most_common(1)[0]
    if not roots and len(votes) == 1:  # no weight tells, so the one variable is the layer that called the graph
        return dict.fromkeys(votes, running)
    return roots


def _module_paths(node: Any) -> list[_Path]:
    """Returns the modules around a node, with the innermost first.

    ``L['self']._modules['blocks'][0]`` is ``blocks.0`` in ``L['self']``.
    """
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = []
    for text, _ in reversed(stack.values()):
        variable = ""
        if found := _VARIABLE.search(text):
            variable = found[0]
        below_variable = text.replace(variable, "", 1)
        words = re.findall(r"[^][.,()'\s]+", _NO_PART_OF_A_NAME.sub("", below_variable))
        paths.append(_Path(variable, ".".join(word for word in words if not is_wrapper_child(word))))
    return paths


def _op_of(node: Any) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0].strip("_")


def _line_of(node: Any) -> Line | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    for file, number in reversed(frames):
        if not is_frameworks_file(file):
            return file, int(number)
    return None


def _layouts(value: Any, symbols: Mapping[str, int]) -> list[Layout]:
    if not isinstance(value, list | tuple):
        value = [value]
    found = []
    for each in value:
        if not isinstance(each, Tensor):
            continue
        shape = numbers_in(",".join(map(str, each.shape)), symbols)
        if shape is not None:
            found.append(layout(shape, each.dtype))
    return found

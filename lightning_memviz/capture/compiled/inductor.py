"""Maps the Python code that Inductor writes to allocate buffers and call kernels."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from lightning_memviz.capture.compiled.code_map import CodeLine, CodeMap, Value
from lightning_memviz.capture.compiled.graph_text import Graph, parse
from lightning_memviz.capture.compiled.kernels import Buffer, Kernel, kernels_of
from lightning_memviz.capture.compiled.owners import Classes, values_of, values_of_backward
from lightning_memviz.capture.compiled.shapes import layouts_of
from lightning_memviz.frames import is_frameworks_file
from lightning_memviz.model.names import common_parent
from lightning_memviz.model.origins import Layout, Operator

_MAX_NAME = 48  # a fused kernel is named after all its operators
_T = TypeVar("_T")


def map_inductor_code(
    graph_text: str,
    code: str,
    first_line: int,
    weights: Sequence[Sequence[str]],
    sizes: Sequence[int | None],
    classes: Classes,
    forward: CodeMap | None,
) -> CodeMap:
    """Returns the layer, operator and source line that each line of Inductor's code stands for.

    Args:
        first_line: The line at which the running function begins.
        weights: For each argument, the layers that have it as a parameter.
        sizes: For each argument, its value if it is a dynamic size.
        forward: For a backward graph, the map of its forward.
    """
    graph = parse(graph_text)
    given = zip(graph.arguments, sizes, strict=True)
    symbols = {graph.symbols[name]: size for name, size in given if name in graph.symbols and size is not None}
    lines = classes.locate(node.quote for node in graph.nodes if node.quote)
    if forward:
        symbols = forward.symbols | symbols
        values = values_of_backward(graph, lines, forward.saved, forward.weights, classes)
    else:
        named = {name: layers for name, layers in zip(graph.arguments, weights, strict=True) if layers}
        values = values_of(graph, lines, named, classes)
    layouts = layouts_of(graph, symbols)
    values, results_of = _as_in_the_model(graph, values, layouts)
    is_all_torchs = all(is_frameworks_file(node.quote.file) for node in graph.nodes if node.quote)
    code_map = CodeMap(has_users_lines=not is_all_torchs)
    for kernel in kernels_of(graph, layouts, code, first_line, symbols):
        code_map.lines.update(_lines_of(kernel, values, results_of))
    if not forward:
        code_map.results = [values.get(name, Value()) for name in graph.results]
        code_map.is_forward = any(name.startswith("primals") for name in graph.arguments)
        code_map.saved = dict(zip(graph.results, code_map.results, strict=True))
        code_map.weights = weights
        code_map.symbols = symbols
    return code_map


def _as_in_the_model(
    graph: Graph, values: dict[str, Value], layouts: Mapping[str, Layout]
) -> tuple[dict[str, Value], dict[str, list[Layout]]]:
    """Returns the values with their shapes and without torch's own lines, and the shapes of each node's results."""
    found = dict(values)
    for name, value in values.items():
        if value.line and is_frameworks_file(value.line[0]):
            found[name] = value._replace(line=None)
    results_of: dict[str, list[Layout]] = {}
    for node in graph.nodes:
        if node.is_view and node.op:  # its memory is that of its base
            shaped = found.get(node.inputs[0], Value()).layout
        elif shaped := layouts.get(node.name):
            maker = node.name
            if node.is_view:  # it only picks one of several results
                maker = node.inputs[0]
            results_of.setdefault(maker, []).append(shaped)
        found[node.name] = found[node.name]._replace(layout=shaped)
    return found, results_of


def _lines_of(
    kernel: Kernel, values: Mapping[str, Value], results_of: Mapping[str, list[Layout]]
) -> dict[int, CodeLine]:
    """Returns the line that calls a kernel, and those that allocate or reuse its outputs."""
    op = _short_name(kernel.op)
    made: set[str] = set()
    for buffer in kernel.outputs:
        made |= buffer.nodes
    if not made:
        made = kernel.nodes
    allocated: list[Layout] = []
    if kernel.allocates:
        for name in sorted(made):
            allocated += results_of.get(name, ())
    call = _line_for(made, values, Operator(op, allocated))
    if kernel.is_tuned:
        call = call._replace(place=(None, Operator("autotuning", [])))

    lines = {kernel.line: call}
    for buffer in kernel.outputs:
        if buffer.line != kernel.line:
            line = _line_for(buffer.nodes or kernel.nodes, values, Operator(op, _layouts_of(buffer, results_of)))
            lines[buffer.line] = line._replace(allocation=buffer.allocation, size=buffer.size)
    return lines


def _short_name(op: str) -> str:
    name = re.sub("_+", "_", op).strip("_")
    if len(name) <= _MAX_NAME:
        return name
    whole_words, _, _ = name[:_MAX_NAME].rpartition("_")
    return f"{whole_words}..."


def _line_for(nodes: Collection[str], values: Mapping[str, Value], operator: Operator) -> CodeLine:
    known = [values[name] for name in nodes if name in values]
    place = _agreed(each.line for each in known), operator
    layers = [each.layer for each in known if each.layer is not None]
    if not layers:
        return CodeLine(None, place)
    return CodeLine(common_parent(layers), place)


def _layouts_of(buffer: Buffer, results_of: Mapping[str, list[Layout]]) -> list[Layout]:
    """Returns a buffer's layout. It has none if it is Inductor's own, or if the nodes that it may hold differ."""
    if not buffer.layout or not buffer.size:
        return []
    kind = buffer.layout.size, buffer.layout.dtype
    fitting = []
    for name in buffer.nodes:
        fitting += [each for each in results_of.get(name, ()) if (each.size, each.dtype) == kind]
    found = _agreed(fitting)
    if not found:
        return []
    return [found._replace(size=buffer.size)]


def _agreed(values: Iterable[_T]) -> _T | None:
    different = set(values)
    if len(different) != 1:
        return None
    return different.pop()

"""Gives each node of a graph to a layer.

Inductor's graphs name no modules. But each weight has a layer, so a node that uses a weight has one too. Such a node
is an anchor. Any other node belongs between the anchors before and after it, in the class whose line it comes from.
"""

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from lightning_memviz.capture.compiled.code_map import Value
from lightning_memviz.capture.compiled.graph_text import Graph, Node, Quote
from lightning_memviz.capture.compiled.quotes import locate
from lightning_memviz.capture.layers import Layers
from lightning_memviz.frames import is_frameworks_file
from lightning_memviz.model.names import common_parent, is_within, lineage, parent_of
from lightning_memviz.model.origins import Line

_SCALINGS = ("mul", "add")  # how a norm uses its weights, at its end
_Lines = Mapping[Quote | None, Line]
_NORM_STEPS = 2  # from a norm's statistics to its weight


class _Anchor(NamedTuple):
    position: int
    layer: str
    node: Node
    distance: int = 0  # in operators that compute


class Classes:
    """Which layers' classes each source line is in."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    @cached_property
    def _by_line(self) -> dict[Line, set[type]]:
        found = defaultdict(set)
        for kind in {type(module) for _, module in self._layers.modules}:
            members = (member for base in kind.__mro__ for member in vars(base).values())
            for function in filter(inspect.isfunction, members):
                if code := getattr(inspect.unwrap(function), "__code__", None):
                    for _, _, number in code.co_lines():
                        found[code.co_filename, number or 0].add(kind)
        return dict(found)

    @cached_property
    def _by_layer(self) -> dict[str, type]:
        return {name: type(module) for name, module in self._layers.modules}  # what a wrapper wraps comes later

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in filter(None, self._by_layer):
            found[parent_of(name)].append(name)
        return found

    @cached_property
    def _files(self) -> tuple[set[str], list[str]]:
        """All that are loaded, and those of the user's classes."""
        own = sorted({file for file, _ in self._by_line})
        loaded = (vars(module).get("__file__") for module in [*sys.modules.values()] if type(module) is type(sys))
        return {*own, *filter(None, loaded)}, [each for each in own if not is_frameworks_file(each)]

    def locate(self, quotes: Iterable[Quote]) -> dict[Quote | None, Line]:
        return dict(locate(quotes, *self._files).items())

    def around(self, layer: str, line: Line | None) -> str | None:
        """The layer or the nearest ancestor that has this line in its class."""
        kinds = self._by_line.get(line, ()) if line else ()
        return next((each for each in lineage(layer) if self._by_layer.get(each) in kinds), None)

    def beside(self, layer: str, line: Line | None) -> str | None:
        """The same among the children of those layers. It finds modules that have no weights."""
        kinds = self._by_line.get(line, ()) if line else ()
        children = (child for each in lineage(layer) for child in self._children[each])
        return next((child for child in children if self._by_layer[child] in kinds), None) if kinds else None


def values_of(graph: Graph, lines: _Lines, weights: Mapping[str, Sequence[str]], classes: Classes) -> dict[str, Value]:
    """Each argument and node, by name. ``weights`` has the layers of each argument that is a parameter."""
    values, anchors = _weights_and_anchors(graph, lines, weights)
    before, after = _nearest_anchors(graph, anchors, values)
    users = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            users[name].append(node.name)
    for node in graph.nodes:
        if node.name in values:
            continue
        line = lines.get(node.quote)
        if node.is_view:  # its memory is that of its base
            values[node.name] = values.get(node.inputs[0], Value())
        elif not users[node.name] and len(node.inputs) == 1 and node.inputs[0] in after:  # such as ReLU's mask
            values[node.name] = Value(values.get(node.inputs[0], Value()).layer, node.op, line)
        elif node.name in before:
            layer = _between(node, line, before[node.name], after.get(node.name), classes)
            values[node.name] = Value(layer, node.op, line)
        else:
            values[node.name] = Value(None, node.op, line)

    # What no weight leads to, such as a mask, belongs with what uses it.
    for node in reversed(graph.nodes):
        value, layers = values[node.name], {values[name].layer for name in users[node.name]}
        if value.layer is None and layers - {None}:
            layer = common_parent(each for each in layers if each is not None)
            if classes.around(layer, value.line) is None:
                layer = classes.beside(layer, value.line) or layer
            values[node.name] = value._replace(layer=layer)
    for node in graph.nodes:
        if values[node.name].layer is None and node.inputs:
            values[node.name] = values[node.name]._replace(layer=values.get(node.inputs[0], Value()).layer)
    return values


def values_of_backward(
    graph: Graph, lines: _Lines, saved: Mapping[str, Value], weights: Sequence[Sequence[str]], classes: Classes
) -> dict[str, Value]:
    """A node that reads a weight, or makes its gradient, is that layer's. Any other goes by its line's class.

    Args:
        weights: For each result, the layers whose gradient it is.
    """
    values = {name: saved.get(name, Value()) for name in graph.arguments}
    makes = {name: layers[0] for name, layers in zip(graph.results, weights, strict=False) if layers}
    for node in reversed(graph.nodes):
        if node.name in makes and (node.is_view or node.op == "convert_element_type"):
            makes.setdefault(node.inputs[0], makes[node.name])
    nearby: str | None = None
    for node in graph.nodes:
        line, inputs = lines.get(node.quote), [values[name] for name in node.inputs]
        if node.is_view:
            values[node.name] = inputs[0]
            continue
        layer = next((each.layer for each in inputs if each.is_weight), makes.get(node.name))
        from_forward = [saved[name].layer for name in node.inputs if name in saved]
        nearby = next((each for each in (layer, *from_forward, *(value.layer for value in inputs)) if each), nearby)
        if layer is None and nearby is not None:
            found = (classes.around(nearby, line), classes.beside(nearby, line), parent_of(nearby))
            layer = next(each for each in found if each is not None)
        values[node.name] = Value(layer, node.op, line, bool(inputs) and all(each.is_weight for each in inputs))
    return values


def _weights_and_anchors(
    graph: Graph, lines: _Lines, weights: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Value], dict[str, _Anchor]]:
    values = {name: Value(layers[0], is_weight=True) for name, layers in weights.items()}
    anchors: dict[str, _Anchor] = {}
    uses: Counter[str] = Counter()
    for position, node in enumerate(graph.nodes):
        if not (used := [name for name in node.inputs if name in values and values[name].is_weight]):
            continue
        layer = values[used[0]].layer or ""
        if tied := weights.get(used[0]):  # the layers that share a weight use it one after another
            layer = tied[min(uses[used[0]], len(tied) - 1)]
            uses[used[0]] += 1
        op = values[used[0]].op if node.is_view else node.op
        values[node.name] = Value(layer, op, lines.get(node.quote), is_weight=len(used) == len(node.inputs))
        values.update((name, values[name]._replace(line=values[name].line or lines.get(node.quote))) for name in used)
        if len(used) < len(node.inputs):
            anchors[node.name] = _Anchor(position, layer, node)
    return values, anchors


def _nearest_anchors(
    graph: Graph, anchors: dict[str, _Anchor], values: dict[str, Value]
) -> tuple[dict[str, _Anchor], dict[str, _Anchor]]:
    """For each node, the last anchor that leads to it, and the first that it leads to."""
    before, after = dict(anchors), dict(anchors)
    for node in graph.nodes:
        if node.name not in values and (found := [before[name] for name in node.inputs if name in before]):
            last = max(found, key=lambda each: (each.position, -each.distance))
            before[node.name] = last._replace(distance=last.distance + (not node.is_view))
    for node in reversed(graph.nodes):
        if anchor := after.get(node.name):
            anchor = anchor._replace(distance=anchor.distance + (not node.is_view))
            for name in node.inputs:
                known = after.get(name)
                if not known or (anchor.position, anchor.distance) < (known.position, known.distance):
                    after[name] = anchor
    return before, after


def _between(node: Node, line: Line | None, before: _Anchor, after: _Anchor | None, classes: Classes) -> str:
    near = [before, after] if after else [before]
    scopes = {each.position: classes.around(each.layer, line) for each in near}
    if all(scope is None for scope in scopes.values()):
        if own := classes.beside(common_parent(each.layer for each in near), line):
            return own
    else:
        near = [each for each in near if scopes[each.position] is not None]
    if len({scopes[each.position] for each in near}) > 1:  # the end of one block, or the start of the next
        near = [each for each in near if each.node.statement == node.statement] or near

    nearest = min(near, key=lambda each: each.distance)
    if after in near and after and after.node.op in _SCALINGS and after.distance <= min(_NORM_STEPS, before.distance):
        return after.layer
    parent = common_parent(each.layer for each in near) if len(near) > 1 else parent_of(nearest.layer)
    scope = scopes[nearest.position]
    if scope is not None and not is_within(parent, scope):
        return scope
    if len(near) == 1:
        return parent if scope is None else scope
    # Between two blocks of a stack, it stays in the nearer one.
    inner = next((each for each in lineage(nearest.layer) if each and parent_of(each) == parent), "")
    return inner if inner.rpartition(".")[2].isdigit() and inner != nearest.layer else parent

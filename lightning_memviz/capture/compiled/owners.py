"""Gives each node of a graph to a layer.

Inductor's graphs name no modules. But each weight has a layer, so a node that uses a weight has one too. Such a node
is an anchor. Any other node belongs between the anchors before and after it, in the class whose line it comes from.
"""

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import CodeType, ModuleType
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

    def past(self, node: Node) -> "_Anchor":
        """Returns this anchor as it is seen from the other side of a node."""
        if node.is_view:
            return self
        return self._replace(distance=self.distance + 1)


class Classes:
    """Tells which layers' classes each source line is in."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    @cached_property
    def _by_line(self) -> dict[Line, set[type]]:
        found = defaultdict(set)
        for kind in {type(module) for _, module in self._layers.modules}:
            for code in _code_of_methods(kind):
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
        """Returns all files that are loaded, and the files of the user's classes."""
        of_classes = sorted({file for file, _ in self._by_line})
        loaded = set(of_classes)
        for module in [*sys.modules.values()]:
            if type(module) is ModuleType and vars(module).get("__file__"):
                loaded.add(vars(module)["__file__"])
        return loaded, [each for each in of_classes if not is_frameworks_file(each)]

    def locate(self, quotes: Iterable[Quote]) -> dict[Quote | None, Line]:
        return dict(locate(quotes, *self._files).items())

    def around(self, layer: str, line: Line | None) -> str | None:
        """Returns the layer, or its nearest ancestor, that has this line in its class."""
        kinds = self._classes_with(line)
        for outer in lineage(layer):
            if self._by_layer.get(outer) in kinds:
                return outer
        return None

    def beside(self, layer: str, line: Line | None) -> str | None:
        """Returns a child of the layer or of an ancestor, that has this line in its class.

        This finds the modules that have no weights.
        """
        kinds = self._classes_with(line)
        if not kinds:
            return None
        for outer in lineage(layer):
            for child in self._children[outer]:
                if self._by_layer[child] in kinds:
                    return child
        return None

    def _classes_with(self, line: Line | None) -> Collection[type]:
        if not line:
            return ()
        return self._by_line.get(line, ())


def _code_of_methods(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        for function in filter(inspect.isfunction, vars(base).values()):
            if code := getattr(inspect.unwrap(function), "__code__", None):
                yield code


def values_of(graph: Graph, lines: _Lines, weights: Mapping[str, Sequence[str]], classes: Classes) -> dict[str, Value]:
    """Returns each argument and node by name. ``weights`` has the layers of each argument that is a parameter."""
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

    _place_with_their_users(graph, values, users, classes)
    for node in graph.nodes:
        if values[node.name].layer is None and node.inputs:
            first_input = values.get(node.inputs[0], Value())
            values[node.name] = values[node.name]._replace(layer=first_input.layer)
    return values


def _place_with_their_users(
    graph: Graph, values: dict[str, Value], users: Mapping[str, list[str]], classes: Classes
) -> None:
    """Places the nodes that have no layer yet. What no weight leads to, such as a mask, belongs with what uses it."""
    for node in reversed(graph.nodes):
        value = values[node.name]
        if value.layer is not None:
            continue
        of_users = [values[name].layer for name in users[node.name]]
        layers = {each for each in of_users if each is not None}
        if not layers:
            continue
        layer = common_parent(layers)
        if classes.around(layer, value.line) is None:
            layer = classes.beside(layer, value.line) or layer
        values[node.name] = value._replace(layer=layer)


def values_of_backward(
    graph: Graph, lines: _Lines, saved: Mapping[str, Value], weights: Sequence[Sequence[str]], classes: Classes
) -> dict[str, Value]:
    """Returns each argument and node of a backward graph by name.

    A node that reads a weight, or makes its gradient, is that layer's. Any other goes by its line's class.

    Args:
        weights: For each result, the layers whose gradient it is.
    """
    values = {name: saved.get(name, Value()) for name in graph.arguments}
    gradient_of = _makers_of_gradients(graph, weights)
    nearby: str | None = None  # the last layer that a node had to do with
    for node in graph.nodes:
        inputs = [values[name] for name in node.inputs]
        if node.is_view:
            values[node.name] = inputs[0]
            continue
        line = lines.get(node.quote)
        read_weights = [each for each in inputs if each.is_weight]
        layer = gradient_of.get(node.name)
        if read_weights:
            layer = read_weights[0].layer
        of_forward = [saved[name].layer for name in node.inputs if name in saved]
        of_inputs = [each.layer for each in inputs]
        for hint in (layer, *of_forward, *of_inputs):
            if hint:
                nearby = hint
                break
        if layer is None and nearby is not None:
            layer = _near(nearby, line, classes)
        is_weight = bool(inputs) and len(read_weights) == len(inputs)
        values[node.name] = Value(layer, node.op, line, is_weight)
    return values


def _makers_of_gradients(graph: Graph, weights: Sequence[Sequence[str]]) -> dict[str, str]:
    """Returns the layer whose gradient each node makes, also where a view or a cast comes after the node."""
    layer_of = {name: layers[0] for name, layers in zip(graph.results, weights, strict=False) if layers}
    for node in reversed(graph.nodes):
        if node.name in layer_of and (node.is_view or node.op == "convert_element_type"):
            layer_of.setdefault(node.inputs[0], layer_of[node.name])
    return layer_of


def _near(layer: str, line: Line | None, classes: Classes) -> str:
    """Returns the layer near this one that has the line in its class, or else its parent."""
    found = classes.around(layer, line)
    if found is None:
        found = classes.beside(layer, line)
    if found is None:
        found = parent_of(layer)
    return found


def _weights_and_anchors(
    graph: Graph, lines: _Lines, weights: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Value], dict[str, _Anchor]]:
    values = {name: Value(layers[0], is_weight=True) for name, layers in weights.items()}
    anchors: dict[str, _Anchor] = {}
    uses: Counter[str] = Counter()
    for position, node in enumerate(graph.nodes):
        used = [name for name in node.inputs if name in values and values[name].is_weight]
        if not used:
            continue
        first = used[0]
        layer = values[first].layer or ""
        if tied := weights.get(first):  # the layers that share a weight use it one after another
            layer = tied[min(uses[first], len(tied) - 1)]
            uses[first] += 1
        op = node.op
        if node.is_view:
            op = values[first].op
        line = lines.get(node.quote)
        values[node.name] = Value(layer, op, line, is_weight=len(used) == len(node.inputs))
        for name in used:
            if not values[name].line:
                values[name] = values[name]._replace(line=line)
        if len(used) < len(node.inputs):
            anchors[node.name] = _Anchor(position, layer, node)
    return values, anchors


def _nearest_anchors(
    graph: Graph, anchors: dict[str, _Anchor], values: dict[str, Value]
) -> tuple[dict[str, _Anchor], dict[str, _Anchor]]:
    """Returns the last anchor that leads to each node, and the first that each node leads to."""
    before = dict(anchors)
    for node in graph.nodes:
        if node.name in values:
            continue
        if found := [before[name] for name in node.inputs if name in before]:
            last = max(found, key=lambda each: (each.position, -each.distance))
            before[node.name] = last.past(node)

    after = dict(anchors)
    for node in reversed(graph.nodes):
        if node.name not in after:
            continue
        anchor = after[node.name].past(node)
        for name in node.inputs:
            known = after.get(name)
            if not known or (anchor.position, anchor.distance) < (known.position, known.distance):
                after[name] = anchor
    return before, after


def _between(node: Node, line: Line | None, before: _Anchor, after: _Anchor | None, classes: Classes) -> str:
    """Returns the layer of a node that lies between two anchors, or after the last one."""
    near = [before]
    if after:
        near.append(after)
    scopes = {each.position: classes.around(each.layer, line) for each in near}
    if in_scope := [each for each in near if scopes[each.position] is not None]:
        near = in_scope
    elif without_weights := classes.beside(common_parent(each.layer for each in near), line):
        return without_weights
    if len({scopes[each.position] for each in near}) > 1:  # the end of one block, or the start of the next
        near = [each for each in near if each.node.statement == node.statement] or near

    if after and after in near and _is_in_a_norm(before, after):
        return after.layer
    nearest = min(near, key=lambda each: each.distance)
    scope = scopes[nearest.position]
    if len(near) == 1:
        if scope is None:
            return parent_of(nearest.layer)
        return scope
    parent = common_parent(each.layer for each in near)
    if scope is not None and not is_within(parent, scope):
        return scope
    # Between two blocks of a stack, it stays in the nearer one.
    inner = _child_on_the_way(parent, nearest.layer)
    is_a_block = inner.rpartition(".")[2].isdigit()
    if is_a_block and inner != nearest.layer:
        return inner
    return parent


def _is_in_a_norm(before: _Anchor, after: _Anchor) -> bool:
    return after.node.op in _SCALINGS and after.distance <= min(_NORM_STEPS, before.distance)


def _child_on_the_way(parent: str, layer: str) -> str:
    """Returns the child of ``parent`` that is or holds the layer. It is empty if there is none."""
    for outer in lineage(layer):
        if outer and parent_of(outer) == parent:
            return outer
    return ""

"""Works out the shapes that the nodes of a printed graph have in the model."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx.graph import dtype_abbrs  # type: ignore[attr-defined]

from lightning_memviz.capture.compiled.graph_text import Graph, Node
from lightning_memviz.capture.layouts import PRODUCTS, RESHAPES, layout
from lightning_memviz.model.origins import Layout

_DTYPES: dict[str, torch.dtype] = {short: dtype for dtype, short in dtype_abbrs.items()}


def numbers_in(text: str, symbols: Mapping[str, int]) -> tuple[int, ...] | None:
    """Returns the numbers in a list such as ``8, 4*s0``.

    Returns None if it has more than sums of products, or a symbol that is not known.
    """
    items = text.replace(" ", "").split(",")
    try:
        return tuple(_sum_of_products(each, symbols) for each in items if each)
    except KeyError:
        return None


def _sum_of_products(expression: str, symbols: Mapping[str, int]) -> int:
    total = 0
    for term in expression.split("+"):
        product = 1
        for factor in term.split("*"):
            if factor.isdigit():
                product *= int(factor)
            else:
                product *= symbols[factor]
        total += product
    return total


def layouts_of(graph: Graph, symbols: Mapping[str, int]) -> dict[str, Layout]:
    users = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            users[name].append(node)
    found = {}
    for node in graph.nodes:
        shaped = node
        if node.op in PRODUCTS:
            shaped = _unfolded(node, users)
        shape = numbers_in(shaped.sizes, symbols)
        if shape is not None and node.dtype in _DTYPES:
            found[node.name] = layout(shape, _DTYPES[node.dtype])
    return found


def _unfolded(product: Node, users: Mapping[str, list[Node]]) -> Node:
    """Returns the reshape that unfolds a product, or else the product itself.

    Inductor may add the bias before it unfolds the result.
    """
    node = product
    while node.sizes == product.sizes:
        on_the_same_line = [each for each in users[node.name] if each.quote == node.quote]
        if not on_the_same_line:
            break
        node = on_the_same_line[0]
        if node.op in RESHAPES:
            return node
    return product

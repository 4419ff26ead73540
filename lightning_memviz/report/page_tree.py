"""This module makes the page's tree of one batch, folded so that it has no more than a given number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_memviz.model.blocks import Ints, Mask, sums
from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.names import parent_of
from lightning_memviz.model.view import Rows, TableView

_NODE, _CATEGORY, _NAME, _DESCRIPTION, _COUNT, _BYTES = range(6)  # the columns of a view's tensors


class Words(dict[str, int]):
    """This table gives each text a number, so that the whole page holds the text only once."""

    def __missing__(self, word: str) -> int:
        self[word] = len(self)
        return self[word]


def tree_data(batch: TracedBatch, view: TableView, words: Words, most_rows: int) -> dict[str, Any]:
    """Returns the nodes, parents first, and their rows. To fit, tensor names go first, and then the smallest layers."""
    names, parents = _hierarchy(batch.table.layers)
    index = {name: position for position, name in enumerate(names)}
    layer = np.array([index[name] for name in batch.table.layers])[view.blocks.layer]
    tensor = view.blocks.tensor
    rows = view.rows(batch.peak_event, layer, tensor)
    if len(rows.block) + len(names) > most_rows // 2:
        tensor = np.zeros_like(tensor)
        rows = view.rows(batch.peak_event, layer, tensor)

    layer_of_row = layer[rows.block]
    weight = _weights(rows, layer_of_row, parents)
    kept = _heaviest_that_fit(weight, layer_of_row, most_rows)
    node_of, nodes = _fold(names, parents, kept, weight, words)

    node = node_of[layer]
    rows = view.rows(batch.peak_event, node, tensor)
    tensor_words = np.array([words[name] for name in batch.table.tensors])
    columns = (
        node[rows.block],
        view.blocks.category[rows.block],
        tensor_words[tensor[rows.block]],
        rows.held,
        rows.most,
    )
    compiled_layers = [index[name] for name in batch.trace.compiled if name in index]
    return {
        "nodes": _as_pairs(nodes),
        "rows": np.stack(columns, axis=1).ravel().tolist(),
        "compiled": [int(node_of[each]) for each in compiled_layers if kept[each]],
        **_tensors(batch, view, node, tensor_words[tensor], words, most_rows // 4),
    }


def _hierarchy(layers: Sequence[str]) -> tuple[list[str], list[int]]:
    """Returns the layers with all their ancestors, and the position of each one's parent."""
    index = {"": 0}
    parents = [-1]

    def add(name: str) -> int:
        if name not in index:
            parents.append(add(parent_of(name)))
            index[name] = len(index)
        return index[name]

    for name in layers:
        add(name)
    return list(index), parents


def _weights(rows: Rows, layer_of_row: Ints, parents: list[int]) -> Ints:
    """Weighs each layer by what it and all below it hold, at the peak and at the most."""
    weight = sums(layer_of_row, rows.most + rows.held, len(parents))
    for child in range(len(parents) - 1, 0, -1):
        weight[parents[child]] += weight[child]
    return weight


def _heaviest_that_fit(weight: Ints, layer_of_row: Ints, most_rows: int) -> Mask:
    """Marks the layers to keep. Each costs its rows, and one more for its node."""
    order = np.argsort(-weight, kind="stable")  # a parent comes before its children
    row_counts = np.bincount(layer_of_row, minlength=len(weight))
    cost = np.cumsum(row_counts[order] + 1)
    fits = (cost <= most_rows) & (weight[order] > 0)
    kept = np.zeros(len(weight), dtype=bool)
    kept[order[fits]] = True
    kept[0] = True
    return kept


@dataclass
class _TreeNode:
    parent: int
    word: int = 0
    folded_layers: int = 0  # for a node that stands for several small layers


def _fold(names: list[str], parents: list[int], kept: Mask, weight: Ints, words: Words) -> tuple[Ints, list[_TreeNode]]:
    """Returns each layer's node, and the nodes. The children of a layer that are not kept share one node."""
    node_of = np.zeros(len(names), dtype=np.int64)
    nodes = [_TreeNode(-1)]
    remainders: dict[int, int] = {}
    for child in range(1, len(names)):
        parent = parents[child]
        if kept[child]:
            node_of[child] = len(nodes)
            own_name = names[child].rpartition(".")[2]
            nodes.append(_TreeNode(int(node_of[parent]), words[own_name]))
        elif not kept[parent]:
            node_of[child] = node_of[parent]
        elif weight[child]:
            if parent not in remainders:
                remainders[parent] = len(nodes)
                nodes.append(_TreeNode(int(node_of[parent])))
            node_of[child] = remainders[parent]
            nodes[remainders[parent]].folded_layers += 1
    return node_of, nodes


def _as_pairs(nodes: list[_TreeNode]) -> list[int]:
    """Returns two numbers for each node: its parent, and then its word or minus the count of layers folded in."""
    numbers = []
    for node in nodes:
        if node.folded_layers:
            numbers += [node.parent, -node.folded_layers]
        else:
            numbers += [node.parent, node.word]
    return numbers


def _tensors(batch: TracedBatch, view: TableView, node: Ints, name: Ints, words: Words, most: int) -> dict[str, Any]:
    """Returns the largest groups of like tensors at the peak. Those of no node carry the rest of each description."""
    blocks = view.blocks
    held = blocks.alive(batch.peak_event) & (blocks.description > 0) & batch.table.measured
    keys = np.stack([node, blocks.category, name, blocks.description], axis=1)[held]
    sizes = blocks.size[held]
    groups = _added_up(keys, np.ones_like(sizes), sizes)

    rest = groups[most:]
    rest[:, _NODE] = -1
    rest[:, _NAME] = 0
    rest = _added_up(rest[:, :_COUNT], rest[:, _COUNT], rest[:, _BYTES])
    groups = np.concatenate([groups[:most], rest[:most]])

    used, renumbered = np.unique(groups[:, _DESCRIPTION], return_inverse=True)
    groups[:, _DESCRIPTION] = renumbered
    described = batch.table.described()
    descriptions = []
    for each in used.tolist():
        descriptions.append([words[text] for text in described[each]])
    return {"tensors": groups.ravel().tolist(), "descriptions": descriptions}


def _added_up(keys: Ints, counts: Ints, sizes: Ints) -> Ints:
    """Returns each different row of keys, followed by its count and its bytes. The largest comes first."""
    different, group = np.unique(keys, axis=0, return_inverse=True)
    total_counts = sums(group.ravel(), counts, len(different))
    total_sizes = sums(group.ravel(), sizes, len(different))
    rows = np.column_stack([different, total_counts, total_sizes])
    return rows[np.argsort(-rows[:, _BYTES], kind="stable")]

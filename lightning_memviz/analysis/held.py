"""This module says what was held at one instant, for a post-mortem or a point."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lightning_memviz.analysis.largest import HeldBlock, held_blocks, largest_attributes, largest_tensors
from lightning_memviz.model.blocks import Description
from lightning_memviz.model.events import RESULT, StorageSlice
from lightning_memviz.model.failure import HeldSummary
from lightning_memviz.model.labels import ACTIVATIONS, CATEGORIES, OTHER
from lightning_memviz.model.tree import MemoryTree
from lightning_memviz.model.view import TableView

_LARGEST = 4  # entries in each list of a summary, which is printed in a few lines


class Held(NamedTuple):
    blocks: list[HeldBlock]
    traced: bool  # False if it is from a tensor scan

    @classmethod
    def from_table(cls, view: TableView, event: int) -> "Held":
        return cls(list(held_blocks(view, event)), traced=True)

    @classmethod
    def from_scan(cls, storages: Iterable[list[StorageSlice]], total: int | None) -> "Held":
        """Returns what a tensor scan found. ``total`` is the allocator's own count, where it keeps one."""
        blocks: list[HeldBlock] = []
        for slices in storages:
            blocks.extend(map(_as_block, slices))
        found = sum(each.size for each in blocks)
        if total is not None and total > found:
            blocks.append(HeldBlock("", OTHER, "", total - found, Description()))
        return cls(blocks, traced=False)

    def tree(self) -> MemoryTree:
        tree = MemoryTree()
        for block in self.blocks:
            tree.add(block.layer, block.size, CATEGORIES[block.category])
        return tree

    def summary(self) -> HeldSummary:
        categories: Counter[str] = Counter()
        layers: Counter[str] = Counter()
        for block in self.blocks:
            categories[CATEGORIES[block.category]] += block.size
            layers[block.layer] += block.size
        return HeldSummary(
            self.traced,
            categories.most_common(),
            layers.most_common(_LARGEST),
            largest_attributes(self.blocks, _LARGEST),
            largest_tensors(self.blocks, _LARGEST),
        )


def _as_block(found: StorageSlice) -> HeldBlock:
    description = Description()
    if found.layout:
        description = Description(shape=str(list(found.layout.shape)), dtype=found.layout.dtype)
    category = found.category
    if category == RESULT:
        category = ACTIVATIONS
    return HeldBlock(found.layer, category, found.tensor, found.size, description)

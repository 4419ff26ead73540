"""What was held at one instant, for a post-mortem or a point."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lightning_memviz.analysis.largest import HeldBlock, held_blocks, largest_attributes, largest_tensors
from lightning_memviz.model.blocks import Description
from lightning_memviz.model.events import RESULT, StorageSlice
from lightning_memviz.model.labels import ACTIVATIONS, CATEGORIES, OTHER
from lightning_memviz.model.tree import MemoryTree
from lightning_memviz.model.units import format_size, layer_label
from lightning_memviz.model.view import TableView

_LARGEST = 4


class Held(NamedTuple):
    blocks: list[HeldBlock]
    method: str

    @classmethod
    def from_table(cls, view: TableView, event: int) -> "Held":
        return cls(list(held_blocks(view, event)), "traced")

    @classmethod
    def from_scan(cls, storages: Iterable[list[StorageSlice]], total: int | None) -> "Held":
        """``total`` is the allocator's own count, where it keeps one."""
        blocks = [_as_block(each) for slices in storages for each in slices]
        if total is not None and (rest := total - sum(each.size for each in blocks)) > 0:
            blocks.append(HeldBlock("", OTHER, "", rest, Description()))
        return cls(blocks, "from a tensor scan")

    def tree(self) -> MemoryTree:
        tree = MemoryTree()
        for block in self.blocks:
            tree.add(block.layer, block.size, CATEGORIES[block.category])
        return tree

    def describe(self) -> list[str]:
        categories: Counter[str] = Counter()
        layers: Counter[str] = Counter()
        for block in self.blocks:
            categories[CATEGORIES[block.category]] += block.size
            layers[layer_label(block.layer)] += block.size
        lines = [
            f"Held then: {format_size(layers.total())} ({self.method}): {_listed(categories.most_common())}.",
            f"Largest layers: {_listed(layers.most_common(_LARGEST))}.",
        ]
        if attributes := largest_attributes(self.blocks, _LARGEST):
            lines.append(f"Largest attributes: {_listed(attributes)}.")
        if tensors := largest_tensors(self.blocks, _LARGEST):
            lines += ["Largest tensors:", *(f"  {each}" for each in tensors)]
        return lines


def _as_block(found: StorageSlice) -> HeldBlock:
    description = (
        Description(shape=str(list(found.layout.shape)), dtype=found.layout.dtype) if found.layout else Description()
    )
    category = ACTIVATIONS if found.category == RESULT else found.category
    return HeldBlock(found.layer, category, found.tensor, found.size, description)


def _listed(sizes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes)

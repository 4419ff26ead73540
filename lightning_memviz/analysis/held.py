"""What was held at one instant, for a post-mortem or a point."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lightning_memviz.model.events import RESULT, StorageSlice
from lightning_memviz.model.labels import ACTIVATIONS, CATEGORIES, OTHER
from lightning_memviz.model.tree import MemoryTree
from lightning_memviz.model.units import format_size, layer_label
from lightning_memviz.model.view import TableView

_LARGEST = 4


class Held(NamedTuple):
    rows: Counter[tuple[str, int]]  # bytes by layer and category
    method: str

    @classmethod
    def from_table(cls, view: TableView, event: int) -> "Held":
        alive = view.blocks.select(view.blocks.alive(event))
        rows: Counter[tuple[str, int]] = Counter()
        for layer, category, size in zip(
            alive.layer.tolist(), alive.category.tolist(), alive.size.tolist(), strict=True
        ):
            rows[view.table.layers[layer], category] += size
        return cls(rows, "traced")

    @classmethod
    def from_scan(cls, storages: Iterable[list[StorageSlice]], total: int | None) -> "Held":
        """``total`` is the allocator's own count, where it keeps one."""
        rows: Counter[tuple[str, int]] = Counter()
        for slices in storages:
            for each in slices:
                rows[each.layer, ACTIVATIONS if each.category == RESULT else each.category] += each.size
        if total is not None and total > rows.total():
            rows["", OTHER] += total - rows.total()
        return cls(rows, "from a tensor scan")

    def tree(self) -> MemoryTree:
        tree = MemoryTree()
        for (layer, category), size in self.rows.items():
            tree.add(layer, size, CATEGORIES[category])
        return tree

    def describe(self) -> list[str]:
        categories: Counter[str] = Counter()
        layers: Counter[str] = Counter()
        for (layer, category), size in self.rows.items():
            categories[CATEGORIES[category]] += size
            layers[layer_label(layer)] += size
        return [
            f"Held then: {format_size(self.rows.total())} ({self.method}): {_listed(categories.most_common())}.",
            f"Largest layers: {_listed(layers.most_common(_LARGEST))}.",
        ]


def _listed(sizes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes)

"""A memory tree holds bytes, and its nodes are addressed by dotted name."""

import json
import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.units import format_share, format_size, layer_label, printable


class MemoryTree:
    """A memory tree holds bytes by layer and category. Every node is itself a tree.

    Args:
        name: What to call the root.

    Example::

        tree = MemoryTree()
        tree.add("encoder.linear", 4096, "parameters")
        tree.find("encoder").total_bytes  # 4096
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.children: dict[str, MemoryTree] = {}
        self._own: Counter[str] = Counter()

    @property
    def own_bytes(self) -> int:
        """Returns the bytes that this node holds, without its children."""
        return sum(self._own.values())

    @property
    def total_bytes(self) -> int:
        """Returns the bytes that this node and all below it hold."""
        return sum(node.own_bytes for _, node in self.walk())

    @property
    def categories(self) -> dict[str, int]:
        """Returns ``total_bytes`` by category, the largest first."""
        totals: Counter[str] = Counter()
        for _, node in self.walk():
            totals.update(node._own)
        return {category: size for category, size in totals.most_common() if size}

    def add(self, name: str, size: int, category: str = "other") -> "MemoryTree":
        """Adds bytes to the node of that dotted name, and returns it. It and its ancestors are made as needed."""
        size = operator.index(size)
        if size < 0:
            raise MemvizError(f"size must not be negative, got {size}")
        node = self
        for part in _parts(name):
            if part not in node.children:
                node.children[part] = MemoryTree(part)
            node = node.children[part]
        if size:
            node._own[category] += size
        return node

    def find(self, name: str) -> "MemoryTree | None":
        """Returns the node of that dotted name, if there is one. The empty name is this node."""
        node = self
        for part in _parts(name):
            if part not in node.children:
                return None
            node = node.children[part]
        return node

    def delete(self, name: str) -> "MemoryTree":
        """Removes a node with all below it, and returns it.

        Raises:
            KeyError: If there is no such node below this one.
        """
        above, _, last = name.rpartition(".")
        parent = self.find(above)
        if parent is None or last not in parent.children:
            raise KeyError(name)
        return parent.children.pop(last)

    def walk(self) -> Iterator[tuple[str, "MemoryTree"]]:
        """Yields every dotted name with its node, parents first."""
        pending = [("", self)]
        while pending:
            path, node = pending.pop()
            yield path, node
            prefix = ""
            if node is not self:
                prefix = f"{path}."
            for part, child in reversed(node.children.items()):
                pending.append((prefix + part, child))

    def to_text(self, max_depth: int | None = None) -> str:
        """Returns an indented outline, the largest first."""
        rows = list(self._outline(0, max_depth))
        width = max(len(label) for label, _ in rows)
        whole = self.total_bytes
        lines = []
        for label, node in rows:
            total = node.total_bytes
            parts = ", ".join(f"{printable(name)} {format_size(size)}" for name, size in node.categories.items())
            lines.append(f"{label:<{width}}  {format_size(total):>11}  {format_share(total, whole):>4}  {parts}")
        return "\n".join(line.rstrip() for line in lines)

    def to_json(self) -> str:
        return json.dumps(self._as_dict())

    @classmethod
    def from_json(cls, text: str) -> "MemoryTree":
        """Builds a tree from the text that :meth:`to_json` returned."""
        try:
            return cls._from_dict(json.loads(text))
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise MemvizError(f"not the JSON of a MemoryTree ({error!r})") from error

    def _outline(self, depth: int, max_depth: int | None) -> Iterator[tuple[str, "MemoryTree"]]:
        yield "  " * depth + printable(layer_label(self.name)), self
        if max_depth is None or depth < max_depth:
            for child in sorted(self.children.values(), key=lambda node: -node.total_bytes):
                yield from child._outline(depth + 1, max_depth)

    def _as_dict(self) -> dict[str, Any]:
        children = [child._as_dict() for child in self.children.values()]
        total = self.own_bytes + sum(child["total_bytes"] for child in children)
        return {"name": self.name, "total_bytes": total, "own": dict(self._own), "children": children}

    @classmethod
    def _from_dict(cls, data: dict[str, Any]) -> "MemoryTree":
        node = cls(data["name"])
        for category, size in data["own"].items():
            node.add("", size, category)
        node.children = {child["name"]: cls._from_dict(child) for child in data["children"]}
        return node

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return self.to_text(max_depth=2)


def _parts(name: str) -> list[str]:
    if not name:
        return []
    return name.split(".")

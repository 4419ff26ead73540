"""The account of an allocation that failed."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lightning_memviz.analysis.book import Book
from lightning_memviz.analysis.findings.fragmentation import advice
from lightning_memviz.analysis.job import Batch
from lightning_memviz.events import RESULT, Failure, Piece
from lightning_memviz.records import ACTIVATIONS, CATEGORIES, OTHER, PHASES, Finding, Ledger, Position
from lightning_memviz.tree import MemoryTree
from lightning_memviz.units import format_size, layer_label

_LARGEST = 4


class Pool(NamedTuple):
    """What a caching allocator had to work with."""

    idle: int  # reserved, and in use by no tensor
    free: int  # on the device
    expandable: bool


class Held(NamedTuple):
    """Bytes by layer and category."""

    rows: Counter[tuple[str, int]]
    source: str

    @classmethod
    def from_ledger(cls, ledger: Ledger, moment: int) -> "Held":
        book = Book(ledger)
        rows: Counter[tuple[str, int]] = Counter()
        alive = book.alive(moment)
        for layer, category, size in zip(book.layer[alive], book.category[alive], book.size[alive], strict=True):
            rows[ledger.layers[layer], int(category)] += int(size)
        return cls(rows, "traced")

    @classmethod
    def from_census(cls, storages: Iterable[list[Piece]], total: int | None) -> "Held":
        """``total`` is the allocator's own count, where it keeps one."""
        rows: Counter[tuple[str, int]] = Counter()
        for pieces in storages:
            for layer, category, _, size, _ in pieces:
                rows[layer, ACTIVATIONS if category == RESULT else category] += size
        if total is not None and total > rows.total():
            rows["", OTHER] += total - rows.total()
        return cls(rows, "by census")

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
            f"Held then: {format_size(self.rows.total())} ({self.source}): {_listed(categories.most_common())}.",
            f"Largest layers: {_listed(layers.most_common(_LARGEST))}.",
        ]


def with_traced_place(failure: Failure, ledger: Ledger, moment: int) -> Failure:
    """A traceback shows nothing of where backward was; a trace does."""
    if failure.layer or failure.phase == "optimizer":
        return failure
    book = Book(ledger)
    return failure._replace(phase=PHASES[book.phase_at[moment]], layer=ledger.layers[book.layer_at[moment]])


def account(
    failure: Failure,
    rank: int,
    position: Position | None,
    shapes: str,
    held: Held,
    last_trace: Batch | None,
    pool: Pool | None,
) -> Finding:
    place = f" in {failure.layer}" if failure.layer else ""
    asked = f", asking for {format_size(failure.requested)}" if failure.requested else ""
    lines = [f"Out of memory on {failure.device}{place} during {failure.phase}{asked}."]
    if position:
        index = "" if position.batch_idx is None else f", batch {position.batch_idx}"
        lines.append(f"Stage {position.stage}, step {position.step}{index}{f'; shapes {shapes}' if shapes else ''}.")
    if failure.source:
        lines.append(f"At {failure.source}")
    lines += held.describe() if held.rows else []
    if last_trace and last_trace.peak is not None:
        at = last_trace.trace.position
        size = "" if at.batch_size is None else f", batch size {at.batch_size}"
        lines.append(f"The last trace ({at.stage} step {at.step}{size}) peaked at {format_size(last_trace.peak)}.")
    if pool and failure.requested:
        lines.append(_fragmentation(failure.requested, pool))
    return Finding("oom", rank, failure.layer or failure.phase, failure.requested, "\n".join(lines))


def _fragmentation(requested: int, pool: Pool) -> str:
    room = f"{format_size(pool.idle)} was reserved but unused, and {format_size(pool.free)} was free on the device"
    if not pool.idle or pool.idle + pool.free < requested:
        return f"Fragmentation is not to blame: only {room}."
    return f"Fragmentation is to blame: {room}. That is enough, but not in one piece. {advice(pool.expandable)}"


def _listed(sizes: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes)

"""One search for growth: how many bytes each attribute holds just now."""

from typing import Any

from torch import Tensor

from lightning_memviz.capture.clearing import clearing_of
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.reachable import Path
from lightning_memviz.capture.subject import Subject
from lightning_memviz.events import Clearing, Holding, Holdings
from lightning_memviz.records import HOST


def search(subject: Subject) -> Holdings:
    sizes: dict[Path, list[int]] = {}

    def on_kept(path: Path, tensor: Tensor, size: int, in_graph: bool) -> None:
        if not path.bounded:
            totals = sizes.setdefault(path, [0, 0])
            totals[0] += size
            totals[1] += size * in_graph

    inventory = Inventory(subject)
    held = inventory.everything(on_kept=on_kept)
    framework = {root.name for root in subject.roots() if root.framework}
    managed = set(map(id, subject.reset_each_epoch()))

    found: dict[str, Holding] = {}
    for path, (size, graph) in sizes.items():
        clearing = Clearing.EACH_EPOCH if path.root in framework else Clearing.NEVER
        for step in path.lineage():
            if step.owner is not None:
                by_framework = Clearing.EACH_EPOCH if id(step.owner) in managed else Clearing.NEVER
                kind: Any = type(step.owner)
                clearing = max(clearing, by_framework, clearing_of(kind, step.key))
        # A dict may grow by its keys, so what lies under a key counts for the dict too.
        for step in path.lineage():
            before = found.get(name := str(step), Holding(0, 0, clearing))
            found[name] = Holding(before.size + size, before.graph + graph, clearing)
            if step.owner is not None:
                break
    on_host = sum(piece[3] for pieces in held.get(HOST, {}).values() for piece in pieces)
    return Holdings(found, on_host, [str(path) for path in inventory.unfinished])

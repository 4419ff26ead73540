"""One scan for growth: how many bytes each attribute holds just now."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.scan.walker import AttributePath
from lightning_memviz.findings.leaks.clearing import Clearing, clearing_of
from lightning_memviz.model.labels import HOST


class Holding(NamedTuple):
    size: int
    graph: int  # how much of it is kept alive by autograd graphs
    clearing: Clearing


class Holdings(NamedTuple):
    """The bytes of tensors under each attribute's path."""

    by_path: dict[str, Holding]
    host_tensor_bytes: int
    unfinished: list[str]  # paths under which the scan ran out of time


def find_holders(adapter: TrainingAdapter) -> Holdings:
    sizes: Counter[AttributePath] = Counter()
    in_graphs: Counter[AttributePath] = Counter()

    def on_kept(path: AttributePath, tensor: Tensor, size: int, in_graph: bool) -> None:
        if not path.bounded:
            sizes[path] += size
            in_graphs[path] += size * in_graph

    scanner = TensorScanner(adapter)
    held = scanner.everything(on_kept=on_kept)
    framework = {root.name for root in adapter.roots() if root.framework}
    managed = set(map(id, adapter.reset_each_epoch()))

    found: dict[str, Holding] = {}
    for path, size in sizes.items():
        clearing = Clearing.EACH_EPOCH if path.root in framework else Clearing.NEVER
        for step in path.lineage():
            if step.owner is not None:
                by_framework = Clearing.EACH_EPOCH if id(step.owner) in managed else Clearing.NEVER
                kind: Any = type(step.owner)
                clearing = max(clearing, by_framework, clearing_of(kind, step.key))
        # A dict may grow by its keys, so what lies under a key counts for the dict too.
        for step in path.lineage():
            before = found.get(name := str(step), Holding(0, 0, clearing))
            found[name] = Holding(before.size + size, before.graph + in_graphs[path], clearing)
            if step.owner is not None:
                break
    on_host = sum(each.size for slices in held.get(HOST, {}).values() for each in slices)
    return Holdings(found, on_host, [str(path) for path in scanner.unfinished])

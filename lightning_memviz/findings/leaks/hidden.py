"""The tensors that no attribute of the run leads to, with their holders: globals, caches, closures and garbage."""

import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Parameter
from torch.utils.data import DataLoader, Dataset

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.collector import collector_paused
from lightning_memviz.capture.frames import is_frameworks_module
from lightning_memviz.capture.layouts import dense_tensors
from lightning_memviz.capture.scan import heap
from lightning_memviz.capture.scan.search import Holder, Search, owner_names
from lightning_memviz.capture.scan.walker import AttributePath, Walker, node_of
from lightning_memviz.capture.torch_private.autograd import MAX_VISITED_NODES
from lightning_memviz.capture.torch_private.tensors import is_view, without_overrides
from lightning_memviz.findings.leaks.holders import Holding
from lightning_memviz.model.events import Storages
from lightning_memviz.model.labels import HOST
from lightning_memviz.model.units import KIB, MIB

_NOT_WORTH_A_SEARCH = MIB
_FOR_LIBRARIES = 8 * MIB  # going through all of them takes most of a second
_SMALLEST = KIB
_BUFFERS = {id(bytes), id(bytearray), id(np.ndarray)}


class Hidden(NamedTuple):
    held: dict[Holder, Holding]
    garbage: Holding
    garbage_owners: list[str]  # classes, those with the most bytes first
    is_complete: bool


def find_hidden(adapter: TrainingAdapter, known: list[Storages], *, least: int, with_data: bool) -> Hidden:
    """Fewer than ``least`` bytes are not looked into. Without ``with_data``, what data sets hold is left out."""
    with collector_paused(), without_overrides():
        least = max(least, _NOT_WORTH_A_SEARCH)
        sizes = _unexplained(known, [])
        if not with_data and _total(sizes) >= least:
            sizes = _unexplained(known, heap.instances_of(heap.with_subclasses(Dataset, DataLoader)))
        left = _total(sizes)
        if left < least:
            return Hidden({}, Holding(), [], True)

        search = Search(_roots(adapter))
        found: list[int] = []
        for levels, enough in ((search.from_users, least), (search.from_libraries, max(least, _FOR_LIBRARIES))):
            for level in levels() if left >= enough else ():
                found += (here := level.keys() & sizes.keys())
                if (left := left - sum(sizes[key].size for key in here)) < _NOT_WORTH_A_SEARCH // 4:
                    break
        held: dict[Holder, Holding] = defaultdict(Holding)
        for key, holder in search.holders_of(key for key in found if sizes[key].size >= _SMALLEST).items():
            held[holder].add(sizes[key])
        reached, is_complete = search.reached, search.is_complete
        del search, levels
        garbage = _garbage(reached, sizes) if is_complete and left >= least else (Holding(), [])
        return Hidden(dict(held), *garbage, is_complete or left < _FOR_LIBRARIES)


def find_buffers(adapter: TrainingAdapter) -> dict[str, Holding]:
    """The NumPy arrays and byte strings that the user's variables lead to, by holder."""
    held: dict[str, Holding] = defaultdict(Holding)
    with collector_paused(), without_overrides():
        search = Search(_roots(adapter), with_leaves=True)
        sizes = {
            key: size
            for level in search.from_users()
            for key, value in level.items()
            if id(kind := type(value)) in _BUFFERS
            if (size := value.nbytes if kind is np.ndarray else len(value)) >= _SMALLEST
        }
        for key, holder in search.holders_of(sizes).items():
            held[holder.path].add(Holding(sizes[key], 1))
    return held


def _roots(adapter: TrainingAdapter) -> list[tuple[str, Any]]:
    return [(adapter.name, adapter.model()), *((root.name, root.value) for root in adapter.roots())]


def _total(sizes: dict[int, Holding]) -> int:
    return sum(each.size for each in sizes.values())


def _unexplained(known: list[Storages], data: list[Any]) -> dict[int, Holding]:
    """By the id of a tensor: the storages that it is the first to lead to, with its gradient and its graph."""
    seen = {(device, address) for scan in known for device, storages in scan.items() for address in storages}
    sizes: dict[int, Holding] = {}
    current: Tensor | None = None

    def count(tensor: Tensor, path: AttributePath, in_graph: bool) -> None:
        has_gradient = not in_graph and not is_view(tensor) and tensor.is_leaf
        for each in dense_tensors([tensor, tensor.grad if has_gradient else None]):
            storage = each.untyped_storage()
            if (key := (HOST if each.is_cpu else str(each.device), storage.data_ptr())) not in seen:
                seen.add(key)
                if current is not None:
                    size = storage.nbytes()
                    found = Holding(size, not in_graph, size * in_graph, on_host=size * each.is_cpu)
                    found.weights = size * (type(tensor) is Parameter)
                    sizes.setdefault(id(current), Holding(oldest=weakref.ref(current))).add(found)

    path = AttributePath(None, "")
    Walker(count).walk((path, each) for each in data)
    graphs = Walker(count)
    # torch's own subclasses wrap a plain tensor, or have no memory.
    own_kinds = (kind for kind in heap.with_subclasses(Tensor) if not is_frameworks_module(kind.__module__))
    for current in sorted(heap.instances_of([Tensor, Parameter, *own_kinds]), key=is_view):
        if node_of(current) and graphs.walked.nodes.total() < MAX_VISITED_NODES // 2:
            graphs.walk([(path, current)])
        else:
            count(current, path, False)
    current = None
    return sizes


def _garbage(reached: set[int], sizes: dict[int, Holding]) -> tuple[Holding, list[str]]:
    objects, total, owners = heap.garbage(reached), Holding(), Counter[str]()
    tensors = [objects[key] for key in sizes if key in objects]
    for tensor, owner in zip(tensors, owner_names(tensors, objects), strict=True):
        total.add(sizes[id(tensor)])
        owners[owner] += sizes[id(tensor)].size
    return total, [owner for owner, _ in owners.most_common() if owner]

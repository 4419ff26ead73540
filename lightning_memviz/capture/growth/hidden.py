"""The tensors that no attribute of the run leads to, with their holders: globals, caches, closures and garbage."""

import functools
import gc
import time
import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter
from torch.utils.data import DataLoader, Dataset

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.collector import collector_paused
from lightning_memviz.capture.growth.marks import Marks
from lightning_memviz.capture.layouts import dense_tensors
from lightning_memviz.capture.scan import heap
from lightning_memviz.capture.scan.reach import Reach
from lightning_memviz.capture.scan.search import Search, context_name, deadline, owner_names
from lightning_memviz.capture.scan.walker import AttributePath, Walker, attributes_of, node_of
from lightning_memviz.capture.torch_private.autograd import MAX_VISITED_NODES, sequence_nr_of
from lightning_memviz.capture.torch_private.tensors import is_view, without_overrides
from lightning_memviz.frames import is_frameworks_module
from lightning_memviz.model.events import Storages
from lightning_memviz.model.growth import HeapSearch, Holder, Holding
from lightning_memviz.model.labels import HOST
from lightning_memviz.model.units import KIB, MIB

MAX_TENSORS, _FEW_TENSORS = 50_000, 5000  # each takes about 600 bytes here
_NOT_WORTH_A_SEARCH = MIB
_FOR_LIBRARIES = 8 * MIB  # going through all of them takes most of a second
_SMALLEST = KIB
_LONG_GRAPH = 24  # nodes
_BUFFERS = {id(bytes), id(bytearray), id(np.ndarray)}


def find_hidden(
    adapter: TrainingAdapter,
    known: list[Storages],
    marks: Marks,
    *,
    least: int,
    is_first: bool,
    ignored: list[weakref.ref[Tensor]],
    may_search_libraries: Callable[[Holding], bool],
) -> tuple[HeapSearch, list[weakref.ref[Tensor]]]:
    """Fewer than ``least`` bytes are not looked into. The first search leaves out what data sets hold.

    It also gives the tensors that it did not reach.

    Args:
        may_search_libraries: Gets what the user's variables did not lead to.
    """
    with collector_paused(), without_overrides():
        least, ends_at = max(least, _NOT_WORTH_A_SEARCH), deadline()
        sizes, tensors, is_whole = _unexplained(known, [each() for each in ignored], ends_at)
        if is_first and _total(sizes).size >= least:
            sizes, tensors, is_whole = _unexplained(known, _data_sets(), ends_at)
        left = dict(sizes)
        positions: dict[int, int] = {}  # of those that were reached

        def is_enough(least_bytes: int) -> bool:
            return _total(left).size < least_bytes and all(each.nodes < _LONG_GRAPH for each in left.values())

        def follow(batches: Iterator[range]) -> None:
            for batch in batches:
                ids = map(id, search.reach.objects[batch.start : batch.stop])
                if found := {key: at for key, at in zip(ids, batch, strict=True) if key in left}:
                    positions.update(found)
                    list(map(left.pop, found))
                    if is_enough(_NOT_WORTH_A_SEARCH // 4):
                        return

        if is_enough(least):
            return HeapSearch(), []
        search = Search(_roots(adapter), ends_at)
        follow(search.from_users())
        is_worth_it = _total(left).size >= max(least, _FOR_LIBRARIES)
        if goes_on := is_worth_it and may_search_libraries(_total(left)):
            follow(search.from_libraries())
        elif is_worth_it and is_first:
            follow(search.from_large_containers())
        held: dict[Holder, Holding] = defaultdict(Holding)
        large = (key for key, each in sizes.items() if each.size >= _SMALLEST or each.nodes >= _LONG_GRAPH)
        named = [key for key in large if key in positions]
        for key, holder in zip(named, search.holders_of(map(positions.__getitem__, named)), strict=True):
            held[holder].add(replace(sizes[key], kind=holder.container))
            if not held[holder].oldest and (tensor := tensors[key]()) is not None:
                held[holder].oldest = marks.of(tensor)
        tensor = None  # to tell garbage, references are counted
        search.forget()
        garbage = _garbage(search.reach, left) if search.is_complete and left else (Holding(), [])
        is_complete = search.is_complete and garbage is not None
        if garbage and left and 2 * garbage[0].size < _total(left).size:
            held.update(_in_contexts(left))
        out_of_time = _total(left) if goes_on and not is_complete else Holding()
        unreached = [tensors[key] for key in left if is_complete or is_first]
        found = HeapSearch(dict(held), *garbage or (Holding(), []), is_complete or not is_worth_it, bool(unreached))
        found.out_of_time, found.is_cut_short = out_of_time, goes_on and not is_complete and not is_enough(least)
        found.lacks_tensors = not is_whole
        return found, unreached


def find_buffers(adapter: TrainingAdapter) -> dict[str, Holding]:
    """The NumPy arrays and byte strings that the user's variables lead to, by holder."""
    held: dict[str, Holding] = defaultdict(Holding)

    def size_of(value: Any) -> int:
        return 0 if id(kind := type(value)) not in _BUFFERS else value.nbytes if kind is np.ndarray else len(value)

    def is_wanted(value: Any) -> bool:
        """The collector does not track a dict or a tuple that holds only buffers."""
        return gc.is_tracked(value) or type(value) is dict or type(value) is tuple or size_of(value) >= _SMALLEST

    with collector_paused(), without_overrides():
        search = Search(_roots(adapter), deadline(), is_wanted)
        objects = search.reach.objects
        found = (at for batch in search.from_users() for at in batch if size_of(objects[at]) >= _SMALLEST)
        positions = list(islice(found, 4 * MAX_TENSORS))
        for at, holder in zip(positions, search.holders_of(positions), strict=True):
            held[holder.path].add(Holding(size_of(objects[at]), 1))
    return held


def _in_contexts(sizes: dict[int, Holding]) -> dict[Holder, Holding]:
    """Only native code leads to the ``ctx`` of an autograd function."""
    held: dict[Holder, Holding] = defaultdict(Holding)
    for context in heap.instances_of(heap.with_subclasses(BackwardCFunction)):
        if name := context_name(context):
            for key in sizes.keys() & map(id, attributes_of(context).values()):
                held[Holder(name, name, "ctx", is_users=True)].add(replace(sizes[key], kind="ctx"))
    return held


def _data_sets() -> list[Any]:
    """Each class slows the listing down, and torch has dozens of data pipes."""
    kinds = heap.with_subclasses(Dataset, DataLoader)
    return heap.instances_of([each for each in kinds if ".datapipes." not in str(each.__module__)])


def _roots(adapter: TrainingAdapter) -> list[tuple[str, Any]]:
    return [(adapter.name, adapter.model()), *((root.name, root.value) for root in adapter.roots())]


def _total(sizes: dict[int, Holding]) -> Holding:
    total = Holding()
    for each in sizes.values():
        total.add(each)
    return total


def _unexplained(
    known: list[Storages], data: list[Any], ends_at: float
) -> tuple[dict[int, Holding], dict[int, weakref.ref[Tensor]], bool]:
    """By the id of a tensor: the storages that it is the first to lead to, with its gradient and graph; and itself.

    Also whether there was room and time for every tensor.
    """
    seen = {(device, address) for scan in known for device, storages in scan.items() for address in storages}
    sizes: dict[int, Holding] = {}
    tensors: dict[int, weakref.ref[Tensor]] = {}
    current: Tensor | None = None
    is_mapped = _in_mapped_files()

    def holding_of(tensor: Tensor) -> Holding:
        tensors[id(tensor)] = weakref.ref(tensor)
        return sizes.setdefault(id(tensor), Holding())

    def count(tensor: Tensor, path: AttributePath, in_graph: bool) -> None:
        has_gradient = not in_graph and not is_view(tensor) and tensor.is_leaf
        for each in dense_tensors([tensor, tensor.grad if has_gradient else None]):
            storage = each.untyped_storage()
            if (key := (HOST if each.is_cpu else str(each.device), storage.data_ptr())) not in seen:
                seen.add(key)
                if current is not None and (storage.resizable() or not is_mapped(key[1])):
                    size = storage.nbytes()
                    found = Holding(size, not in_graph, size * in_graph, on_host=size * each.is_cpu)
                    found.on_devices.update({} if each.is_cpu else {key[0]: size})
                    found.weights = size * (type(tensor) is Parameter)
                    holding_of(current).add(found)

    path = AttributePath(None, "")
    Walker(count).walk((path, each) for each in data)
    graphs = Walker(count)
    # torch's own subclasses wrap a plain tensor, or have no memory.
    own_kinds = (kind for kind in heap.with_subclasses(Tensor) if not is_frameworks_module(kind.__module__))
    found = heap.instances_of([Tensor, Parameter, *own_kinds])
    is_whole = len(found) <= MAX_TENSORS
    del found[MAX_TENSORS // 2 : -MAX_TENSORS // 2]  # the oldest and the newest stay
    half_time = (time.perf_counter() + ends_at) / 2
    for number, current in enumerate(sorted(found, key=_results_first)):
        if number > _FEW_TENSORS and time.perf_counter() > half_time:
            is_whole = False
            break
        if node_of(current) and graphs.walked.nodes.total() < MAX_VISITED_NODES // 2:
            before = graphs.walked.nodes.total()
            graphs.walk([(path, current)])
            if nodes := graphs.walked.nodes.total() - before:
                holding_of(current).nodes = nodes
        else:
            count(current, path, False)
    current = None
    return sizes, tensors, is_whole


def _in_mapped_files() -> Callable[[int], bool]:
    """Tells whether an address lies in a file, whose pages the kernel can drop. Only Linux says."""

    @functools.cache
    def ranges() -> list[range]:
        maps = Path("/proc/self/maps")
        lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
        bounds = (line.split()[0].split("-") for line in lines if " /" in line and " /dev/" not in line)
        return [range(int(start, 16), int(end, 16)) for start, end in bounds]

    def is_mapped(address: int) -> bool:
        return any(
            address in each for each in ranges()[bisect_right(ranges(), address, key=lambda r: r.start) - 1 :][:1]
        )

    return is_mapped


def _results_first(tensor: Tensor) -> tuple[int, bool]:
    """What a graph has saved counts for the result that keeps the graph, since no variable leads to it."""
    return -(sequence_nr_of(node) + 1 if (node := node_of(tensor)) else 0), is_view(tensor)


def _garbage(reach: Reach, sizes: dict[int, Holding]) -> tuple[Holding, list[str]] | None:
    if (objects := heap.garbage(reach)) is None:
        return None
    total, owners = Holding(), Counter[str]()
    tensors = [objects[key] for key in sizes if key in objects]
    for tensor, owner in zip(tensors, owner_names(tensors, objects), strict=True):
        total.add(sizes[id(tensor)])
        owners[owner] += sizes[id(tensor)].size
    return total, [owner for owner, _ in owners.most_common() if owner]

"""Lists the live tensors whose storages no tensor scan has found, with what each of them keeps alive."""

import time
import weakref
from bisect import bisect_right
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from lightning_memviz.capture.layouts import dense_tensors
from lightning_memviz.capture.scan import heap
from lightning_memviz.capture.scan.walker import AttributePath, Walker, node_of
from lightning_memviz.capture.torch_private.autograd import MAX_VISITED_NODES, sequence_nr_of
from lightning_memviz.capture.torch_private.tensors import is_plain_leaf, is_view
from lightning_memviz.frames import is_frameworks_module
from lightning_memviz.model.events import Storages
from lightning_memviz.model.growth import Holding
from lightning_memviz.model.labels import HOST

MAX_TENSORS = 50_000  # each takes about 600 bytes here
_FEW_TENSORS = 5000  # so many are always counted, however late it is


class UnexplainedTensors(NamedTuple):
    """These are the tensors with storages that no scan has found.

    Both dicts go by the id of a tensor. Neither keeps it alive.
    """

    sizes: dict[int, Holding]  # the storages that it is the first to lead to, with its gradient and graph
    references: dict[int, weakref.ref[Tensor]]
    is_whole: bool  # whether there was room and time for every tensor


def find_unexplained(known: list[Storages], left_out: list[Any], ends_at: float) -> UnexplainedTensors:
    """Counts the storages that are not known, and that no object in ``left_out`` leads to.

    It leaves half of the time until ``ends_at`` to the search for their holders.
    """
    tally = _StorageTally(known)
    path = AttributePath(None, "")
    Walker(tally.visit).walk((path, each) for each in left_out)

    graphs = Walker(tally.visit)
    tensors = _all_tensors()
    is_whole = len(tensors) <= MAX_TENSORS
    del tensors[MAX_TENSORS // 2 : -MAX_TENSORS // 2]  # the oldest and the newest stay
    half_time = (time.perf_counter() + ends_at) / 2
    for number, tensor in enumerate(sorted(tensors, key=_results_first)):
        if number > _FEW_TENSORS and time.perf_counter() > half_time:
            is_whole = False
            break
        tally.owner = tensor
        if node_of(tensor) and graphs.walked.nodes.total() < MAX_VISITED_NODES // 2:
            nodes_before = graphs.walked.nodes.total()
            graphs.walk([(path, tensor)])
            if nodes := graphs.walked.nodes.total() - nodes_before:
                tally.holding_of(tensor).nodes = nodes
        else:
            tally.visit(tensor, path, False)
    tally.owner = None
    return UnexplainedTensors(tally.sizes, tally.references, is_whole)


class _StorageTally:
    """A tally counts each storage once, for the tensor that is the ``owner`` when it first comes to that storage."""

    def __init__(self, known: list[Storages]) -> None:
        self.owner: Tensor | None = None  # without one, storages are only marked as seen
        self.sizes: dict[int, Holding] = {}
        self.references: dict[int, weakref.ref[Tensor]] = {}
        self._seen: set[tuple[str, int]] = set()  # each device and address
        for scan in known:
            for device, storages in scan.items():
                self._seen.update((device, address) for address in storages)

    def holding_of(self, tensor: Tensor) -> Holding:
        self.references[id(tensor)] = weakref.ref(tensor)
        return self.sizes.setdefault(id(tensor), Holding())

    def visit(self, tensor: Tensor, path: AttributePath, in_graph: bool) -> None:
        gradient = None
        if not in_graph and is_plain_leaf(tensor):
            gradient = tensor.grad
        for each in dense_tensors([tensor, gradient]):
            storage = each.untyped_storage()
            device = HOST if each.is_cpu else str(each.device)
            address = storage.data_ptr()
            if (device, address) in self._seen:
                continue
            self._seen.add((device, address))
            if self.owner is None:
                continue
            if not storage.resizable() and self._is_in_a_file(address):
                continue
            found = _one_storage(storage.nbytes(), device, in_graph=in_graph, is_weight=type(tensor) is Parameter)
            self.holding_of(self.owner).add(found)

    def _is_in_a_file(self, address: int) -> bool:
        """Tells whether an address lies in a mapped file, whose pages the kernel can drop."""
        following = bisect_right(self._mapped_files, address, key=lambda addresses: addresses.start)
        return following > 0 and address in self._mapped_files[following - 1]

    @cached_property
    def _mapped_files(self) -> list[range]:
        """Returns the addresses of each mapped file, in order. Only Linux tells them."""
        maps = Path("/proc/self/maps")
        if not maps.exists():
            return []
        found = []
        for line in maps.read_text(errors="replace").splitlines():
            if " /" in line and " /dev/" not in line:
                start, end = line.split()[0].split("-")
                found.append(range(int(start, 16), int(end, 16)))
        return found


def _one_storage(size: int, device: str, *, in_graph: bool, is_weight: bool) -> Holding:
    holding = Holding(size)
    if in_graph:
        holding.graph = size
    else:
        holding.tensors = 1
    if device == HOST:
        holding.on_host = size
    else:
        holding.on_devices[device] = size
    if is_weight:
        holding.weights = size
    return holding


def _all_tensors() -> list[Tensor]:
    # torch's own subclasses wrap a plain tensor, or have no memory.
    users_kinds = [kind for kind in heap.with_subclasses(Tensor) if not is_frameworks_module(kind.__module__)]
    return heap.instances_of([Tensor, Parameter, *users_kinds])


def _results_first(tensor: Tensor) -> tuple[int, bool]:
    """Returns a key that sorts the newest results first.

    What a graph has saved counts for the result that keeps the graph, since no variable leads to it.
    """
    if node := node_of(tensor):
        return -(sequence_nr_of(node) + 1), is_view(tensor)
    return 0, is_view(tensor)

"""The result of a tensor scan names the live storages, and counts each byte once however many tensors view it."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_memviz.capture.clock import now
from lightning_memviz.capture.layouts import layout
from lightning_memviz.capture.torch_private.distributed import is_dtensor
from lightning_memviz.capture.torch_private.dynamo import outside_dynamo
from lightning_memviz.capture.torch_private.tensors import inner_tensors, is_fake
from lightning_memviz.guard import raise_if_from_a_signal
from lightning_memviz.model.events import StorageFreed, Storages, StorageSlice
from lightning_memviz.model.labels import COMMUNICATION, HOST, PADDING

_PLAIN = (Tensor, nn.Parameter)
_STRIDED = torch.strided


class Part(NamedTuple):
    """A part is the elements of a flat tensor that stand for one parameter."""

    layer: str
    name: str
    numel: int
    full_numel: int


class _StorageReference(weakref.ref[Any]):
    __slots__ = ("address", "device")
    address: int
    device: str


class FreedStorages:
    """Notes when storages are freed, through weak references. The CPU's allocator is silent about older blocks."""

    def __init__(self) -> None:
        self._references: list[_StorageReference] = []
        self._freed: list[StorageFreed] = []
        self._on_free = partial(_note_free, self._freed)

    def watch(self, storage: Any, device: str, address: int) -> None:
        reference = _StorageReference(storage, self._on_free)
        reference.device = device
        reference.address = address
        self._references.append(reference)

    def stop(self) -> list[StorageFreed]:
        self._references = []
        return self._freed


@outside_dynamo
def _note_free(freed: list[StorageFreed], reference: _StorageReference) -> None:
    freed.append(StorageFreed(now(), reference.device, reference.address))


@dataclass
class _Unclaimed:
    """This is the part of a storage that no tensor has claimed yet."""

    size: int
    claimed_offsets: set[int]
    padding_of: str | None


class ScanResult:
    """A scan's result collects the names of storages. The first tensor to claim some bytes gives them their name."""

    def __init__(self, freed: FreedStorages | None = None) -> None:
        self._freed = freed
        self._storages: Storages = defaultdict(dict)
        self._unclaimed: dict[tuple[str, int], _Unclaimed] = {}
        self._device_names: dict[torch.device, str] = {}

    def claim(
        self,
        tensor: Tensor,
        layer: str,
        category: int,
        name: str,
        *,
        unsharded: int = 0,
        padding_of: str | None = None,
        whole: bool = False,
    ) -> int:
        """Names the bytes that a tensor views, or with ``whole`` all its storage. Returns how many had no name yet.

        What is left of the storage in the end goes to its first name, or is padding of the unit ``padding_of``.
        """
        if type(tensor) not in _PLAIN or tensor.layout is not _STRIDED:
            if is_fake(tensor):
                return 0
            inner = inner_tensors(tensor)
            if inner is not None:
                if is_dtensor(tensor):
                    unsharded = tensor.numel() * tensor.element_size()
                size = 0
                for each in inner:  # a generator here would slow every call, by making closure cells
                    size += self.claim(
                        each, layer, category, name, unsharded=unsharded, padding_of=padding_of, whole=whole
                    )
                return size
        try:
            storage = tensor.untyped_storage()
            capacity = storage.nbytes()
            address = 0
            if capacity:
                address = storage.data_ptr()
            size = capacity
            if not whole:
                size = tensor.nbytes
                if size > capacity:  # an expanded tensor
                    size = capacity
        except RuntimeError as error:  # an opaque tensor, as XLA's and oneDNN's are
            raise_if_from_a_signal(error)
            storage = None
            address = -id(tensor)
            size = capacity = tensor.numel() * tensor.element_size()
        if not address or not size:
            return 0

        device = HOST if tensor.is_cpu else self._device_name(tensor.device)
        storages = self._storages[device]
        if size == capacity and address not in storages and not whole and not tensor.is_nested:
            storages[address] = _one_slice(layer, category, name, size, unsharded, tensor.shape, tensor.dtype)
            if self._freed and storage is not None:
                self._freed.watch(storage, device, address)
            return size
        # A part of a storage does not tell the shape of all of it.
        found = None
        if not tensor.is_nested:
            found = layout(tensor.shape, tensor.dtype)
            if found.size != size:
                found = None
        if address not in storages:
            storages[address] = [StorageSlice(layer, category, name, size, unsharded, found)]
            if self._freed and storage is not None:
                self._freed.watch(storage, device, address)
            if size < capacity:
                self._unclaimed[device, address] = _Unclaimed(capacity - size, {_offset(tensor)}, padding_of)
            return size
        rest = self._unclaimed.get((device, address))
        if rest is None or not rest.size:
            return 0
        if whole and rest.padding_of is not None:
            return 0
        if not whole and _offset(tensor) in rest.claimed_offsets:
            return 0
        size = min(size, rest.size)
        rest.size -= size
        rest.claimed_offsets.add(_offset(tensor))
        storages[address].append(StorageSlice(layer, category, name, size, unsharded, found))
        return size

    def claim_flat(self, tensor: Tensor, parts: Iterable[Part], category: int, suffix: str, unit: str) -> None:
        """Names a flat tensor by the parameters that it stands for. The rest is the unit's padding."""
        if not self.claim(tensor, unit, category, "", whole=True):
            return
        device = HOST if tensor.is_cpu else self._device_name(tensor.device)
        slices = self._storages[device][tensor.untyped_storage().data_ptr()]
        left = slices.pop().size
        width = tensor.element_size()
        for part in parts:
            size = min(part.numel * width, left)
            if not size:
                continue
            flat = layout((size // width,), tensor.dtype)
            slices.append(StorageSlice(part.layer, category, part.name + suffix, size, part.full_numel * width, flat))
            left -= size
        if left:
            slices.append(StorageSlice(unit, COMMUNICATION, PADDING, left))

    def finish(self) -> Storages:
        for (device, address), rest in self._unclaimed.items():
            slices = self._storages[device][address]
            if rest.padding_of is None:
                slices[0].size += rest.size
            elif rest.size:
                slices.append(StorageSlice(rest.padding_of, COMMUNICATION, PADDING, rest.size))
        self._unclaimed.clear()
        return dict(self._storages)

    def _device_name(self, device: torch.device) -> str:
        name = self._device_names.get(device)
        if not name:
            name = self._device_names[device] = str(device)
        return name


@lru_cache(maxsize=2**15)
def _one_slice(
    layer: str, category: int, name: str, size: int, unsharded: int, shape: torch.Size, dtype: torch.dtype
) -> list[StorageSlice]:
    """Returns the name of a whole storage, from a cache.

    Every scan finds the same weights and state. Made anew each time, their names would set off full collections.
    """
    found = layout(shape, dtype)
    if found.size != size:
        return [StorageSlice(layer, category, name, size, unsharded)]
    return [StorageSlice(layer, category, name, size, unsharded, found)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in a value, through any lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _offset(tensor: Tensor) -> int:
    if tensor.is_nested:
        return 0
    return int(tensor.storage_offset()) * tensor.element_size()

"""Names the live storages, counting each byte once however many tensors view it."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.clock import now
from lightning_memviz.events import Storages
from lightning_memviz.records import COMMUNICATION, HOST

PADDING = "padding"
_PLAIN, _STRIDED = (Tensor, nn.Parameter), torch.strided


class Part(NamedTuple):
    """A stretch of a flat tensor that stands for one parameter."""

    layer: str
    name: str
    numel: int
    full_numel: int


class Deaths:
    """Notes when storages die, through weak references. The host allocator is silent about older blocks."""

    def __init__(self) -> None:
        self._watched: list[Any] = []  # three entries a storage: the reference, the device and the address
        self._log: list[tuple[int, int]] = []
        self._note = partial(_note, self._log)

    def watch(self, storage: Any, device: str, address: int) -> None:
        self._watched += (weakref.ref(storage, self._note), device, address)

    def stop(self) -> list[tuple[int, str, int]]:
        """The time, device and address of each death."""
        watched, self._watched = self._watched, []
        place = dict(zip(map(id, watched[::3]), range(0, len(watched), 3), strict=True))
        return [(time, watched[place[key] + 1], watched[place[key] + 2]) for time, key in self._log if key in place]


def _note(log: list[tuple[int, int]], reference: Any) -> None:
    log.append((now(), id(reference)))


@dataclass
class _Rest:
    """The part of a storage that no tensor has claimed yet."""

    size: int
    offsets: set[int]
    padding_of: str | None


class Census:
    """Whoever claims bytes first names them."""

    def __init__(self, deaths: Deaths | None = None) -> None:
        self._deaths = deaths
        self._held: Storages = defaultdict(dict)
        self._rests: dict[tuple[str, int], _Rest] = {}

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
        """Name the bytes that a tensor views, or with ``whole`` all its storage. Returns how many were unnamed.

        What is left of the storage in the end goes to its first name, or is padding of the unit ``padding_of``.
        """
        if type(tensor) not in _PLAIN or tensor.layout is not _STRIDED:
            inner = torch_private.inner_tensors(tensor)
            if inner is not None:
                if torch_private.is_dtensor(tensor):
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
            address = storage.data_ptr() if capacity else 0
            size = capacity if whole else tensor.nbytes
            if size > capacity:  # expanded
                size = capacity
        except RuntimeError:  # opaque, as XLA's and oneDNN's are
            storage, address = None, -id(tensor)
            size = capacity = tensor.numel() * tensor.element_size()
        if not address or not size:
            return 0

        device = HOST if tensor.is_cpu else str(tensor.device)
        held = self._held[device]
        if address not in held:
            held[address] = [(layer, category, name, size, unsharded)]
            if self._deaths and storage is not None:
                self._deaths.watch(storage, device, address)
            if size < capacity:
                self._rests[device, address] = _Rest(capacity - size, {_offset(tensor)}, padding_of)
            return size
        rest = self._rests.get((device, address))
        if rest is None or not rest.size or (not whole and _offset(tensor) in rest.offsets):
            return 0
        size = min(size, rest.size)
        rest.size -= size
        rest.offsets.add(_offset(tensor))
        held[address].append((layer, category, name, size, unsharded))
        return size

    def claim_flat(self, tensor: Tensor, parts: Iterable[Part], category: int, suffix: str, unit: str) -> None:
        """Name a flat tensor by the parameters that it stands for. The rest is the unit's padding."""
        if not self.claim(tensor, unit, category, "", whole=True):
            return
        pieces = self._held[HOST if tensor.is_cpu else str(tensor.device)][tensor.untyped_storage().data_ptr()]
        left, width = pieces.pop()[3], tensor.element_size()
        for part in parts:
            if size := min(part.numel * width, left):
                pieces.append((part.layer, category, part.name + suffix, size, part.full_numel * width))
                left -= size
        if left:
            pieces.append((unit, COMMUNICATION, PADDING, left, 0))

    def finish(self) -> Storages:
        for (device, address), rest in self._rests.items():
            pieces = self._held[device][address]
            if rest.padding_of is None:
                layer, category, name, size, unsharded = pieces[0]
                pieces[0] = (layer, category, name, size + rest.size, unsharded)
            elif rest.size:
                pieces.append((rest.padding_of, COMMUNICATION, PADDING, rest.size, 0))
        self._rests.clear()
        return dict(self._held)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Through any lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _offset(tensor: Tensor) -> int:
    return 0 if tensor.is_nested else int(tensor.storage_offset()) * tensor.element_size()

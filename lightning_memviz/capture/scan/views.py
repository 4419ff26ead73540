"""Finds the attributes that view only a small part of the storages that they keep alive."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_memviz.capture.scan.walker import AttributePath
from lightning_memviz.capture.torch_private.tensors import has_address
from lightning_memviz.model.capture import KeptView

_LARGEST_SHARE = 0.5  # of its storage, for a view to count as small. A copy would then save more than half.


@dataclass
class _Storage:
    path: AttributePath
    size: int
    viewed: int = 0  # by all tensors of the scan together


class Views:
    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}  # by address

    def add(self, path: AttributePath, tensor: Tensor, claimed: int) -> None:
        """Notes a kept tensor. ``claimed`` is how much of its storage had no name before."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            return
        is_small = tensor.nbytes < _LARGEST_SHARE * claimed
        may_share_a_known_storage = bool(self._storages) and not claimed
        if not is_small and not may_share_a_known_storage:
            return
        if not has_address(tensor):
            return
        address = tensor.untyped_storage().data_ptr()
        if is_small:
            self._storages[address] = _Storage(path, claimed)
        if address in self._storages:
            self._storages[address].viewed += tensor.nbytes

    def small_ones(self) -> dict[AttributePath, KeptView]:
        found: dict[AttributePath, KeptView] = {}
        for each in self._storages.values():
            if each.viewed >= _LARGEST_SHARE * each.size:
                continue
            if each.path not in found:
                layer, name = each.path.in_model()
                found[each.path] = KeptView(layer, name, 0, 0)
            layer, name, viewed, size = found[each.path]
            found[each.path] = KeptView(layer, name, viewed + each.viewed, size + each.size)
        return found

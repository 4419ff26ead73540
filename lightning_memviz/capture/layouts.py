"""Reads shapes and dtypes as plain values."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning_memviz.capture.torch_private.tensors import has_address, inner_tensors, is_fake
from lightning_memviz.model.origins import Layout

# torch folds the batch's dimensions into one for a product, and a reshape unfolds its result again.
PRODUCTS = frozenset({"mm", "addmm", "bmm"})
RESHAPES = frozenset({"view", "unsafe_view", "reshape", "reshape_alias"})
_MAX_DEPTH = 3  # of containers and wrapper tensors. A container may hold itself.


@functools.lru_cache(maxsize=4096)
def layout(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), str(dtype).removeprefix("torch."), math.prod(shape) * dtype.itemsize)


def layout_of_storage(tensor: Tensor) -> Layout:
    """Returns the layout of a tensor's whole storage.

    A view of only a part of its storage tells just how many elements all of it has.
    """
    shape = list(tensor.shape)
    for dimension, stride in enumerate(tensor.stride()):
        if not stride:  # it is expanded
            shape[dimension] = 1
    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
    if math.prod(shape) != elements:
        return layout((elements,), tensor.dtype)
    return layout(tuple(shape), tensor.dtype)


def dense_tensors(value: Any) -> list[Tensor]:
    """Returns the tensors with an address and a shape, from a tensor of any kind or a plain container.

    Turn off overrides first.
    """
    found: list[Tensor] = []
    _collect([value], found, _MAX_DEPTH)
    return found


def _collect(values: Iterable[Any], found: list[Tensor], depth: int) -> None:
    for value in values:
        kind = type(value)
        items: Any = None
        if issubclass(kind, Tensor):
            if kind is not Tensor and kind is not Parameter:
                items = inner_tensors(value)
            is_dense = items is None and value.layout is torch.strided and not value.is_nested
            if is_dense and not is_fake(value) and has_address(value):
                found.append(value)
        elif kind is list or kind is tuple:
            items = value
        elif issubclass(kind, dict):
            items = dict.values(value)
        if items and depth:
            _collect(items, found, depth - 1)

"""Shapes and dtypes as plain values."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_memviz.capture.torch_private.tensors import has_storage, inner_tensors, is_fake
from lightning_memviz.model.origins import Layout

_MAX_DEPTH = 3


@functools.lru_cache(maxsize=4096)
def layout(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return Layout(tuple(shape), str(dtype).removeprefix("torch."), math.prod(shape) * dtype.itemsize)


def layout_of_storage(tensor: Tensor) -> Layout:
    """A view of only a part of its storage tells just how many elements all of it has."""
    shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
    return layout(shape if math.prod(shape) == elements else (elements,), tensor.dtype)


def dense_tensors(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Those with an address and a shape, in a tensor of any kind or a plain container. Turn off overrides first."""
    kind = type(value)
    if issubclass(kind, Tensor):
        inner = None if kind is Tensor else inner_tensors(value)
        if inner is None and value.layout is torch.strided and not value.is_nested and not is_fake(value):
            yield from (value,) if has_storage(value) else ()
            return
        items: Any = inner or ()
    else:
        items = dict.values(value) if issubclass(kind, dict) else value if kind in (tuple, list) else ()
    for item in items if depth else ():
        yield from dense_tensors(item, depth - 1)

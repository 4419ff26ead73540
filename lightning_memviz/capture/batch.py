"""A glance at a batch, cheap enough for every one. It keeps shapes, never tensors."""

import dataclasses
from collections import UserDict
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

_MAX_ITEMS = 32
_MAX_DEPTH = 4


class Glance(NamedTuple):
    shapes: list[tuple[Any, tuple[int, ...]]]  # each tensor's key or position, and its shape
    elements: int
    size: int | None  # the first tensor's first dimension, or the length of a list of strings

    def describe(self) -> str:
        return ", ".join(
            f"{key}: {list(shape)}" if type(key) is str else str(list(shape)) for key, shape in self.shapes
        )


def glance(batch: Any) -> Glance:
    shapes: list[tuple[Any, Any]] = []
    texts: list[int] = []
    _collect(batch, None, _MAX_DEPTH, shapes, texts)
    elements, size = 0, None
    for _, shape in shapes:
        elements += shape.numel()
        if size is None and shape:
            size = shape[0]
    return Glance(shapes, elements, texts[0] if size is None and texts else size)


def _collect(value: Any, key: Any, depth: int, shapes: list[tuple[Any, Any]], texts: list[int]) -> None:
    if isinstance(value, Tensor):
        try:  # noqa: SIM105 - a context manager would double the cost
            shapes.append((key, value.shape))
        except RuntimeError:  # a nested tensor has none
            pass
        return
    if not depth or len(shapes) >= _MAX_ITEMS:
        return
    items: Any
    if isinstance(value, (list, tuple)):
        if value and isinstance(value[0], str):
            texts.append(len(value))
        items = enumerate(value)
    elif isinstance(value, (dict, UserDict)):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        return
    for name, item in islice(items, _MAX_ITEMS):
        _collect(item, name, depth - 1, shapes, texts)

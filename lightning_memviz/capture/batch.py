"""A glance at a batch, cheap enough for every one. It keeps shapes, never tensors."""

import dataclasses
from collections import UserDict
from itertools import islice
from typing import Any

from torch import Tensor

_MAX_ITEMS = 32
_MAX_DEPTH = 4
_SEQUENCES = (list, tuple)


Shapes = list[tuple[Any, Any]]  # each tensor's key or position with its shape, or a list of strings' with its length


def glance(batch: Any) -> tuple[Shapes, int]:
    """The shapes, and the number of elements in all."""
    shapes: Shapes = []
    if type(batch) is list and len(batch) < _MAX_ITEMS:  # the usual batch, without a call for each item
        elements = 0
        for item in batch:
            if type(item) is not Tensor or item.is_nested:
                shapes.clear()
                break
            shapes.append((None, item.shape))
            elements += item.numel()
        else:
            return shapes, elements
    return shapes, _collect(batch, None, _MAX_DEPTH, shapes)


def size_of(shapes: Shapes) -> int | None:
    """The first tensor's first dimension, or else the length of a list of strings."""
    sizes = [shape[0] for _, shape in shapes if type(shape) is not int and shape]
    return next(iter(sizes or [shape for _, shape in shapes if type(shape) is int]), None)


def describe(shapes: Shapes) -> str:
    texts = ((key, f"{shape} strings" if type(shape) is int else str(list(shape))) for key, shape in shapes)
    return ", ".join(f"{key}: {text}" if type(key) is str else text for key, text in texts)


def _collect(value: Any, key: Any, depth: int, shapes: Shapes) -> int:
    kind = type(value)
    items: Any
    if issubclass(kind, _SEQUENCES):
        if value and type(value[0]) is str:
            shapes.append((key, len(value)))
        items = enumerate(value)
    elif issubclass(kind, Tensor):
        if value.is_nested:  # it has no shape
            return 0
        shapes.append((key, shape := value.shape))
        return int(shape.numel())
    elif issubclass(kind, dict) or isinstance(value, UserDict):
        items = value.items()
    elif dataclasses.is_dataclass(kind):
        items = _fields(value)
    else:
        return 0
    elements = 0
    if depth and len(shapes) < _MAX_ITEMS:
        for name, item in islice(items, _MAX_ITEMS):
            elements += _collect(item, name, depth - 1, shapes)
    return elements


def _fields(value: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]

"""The shapes of a batch. Reading them is cheap enough for every batch, and keeps no tensor."""

import dataclasses
from collections import UserDict
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

_MAX_ITEMS = 32
_MAX_DEPTH = 4


class Shape(NamedTuple):
    key: Any  # in its dict, dataclass or list
    sizes: tuple[int, ...]
    is_text: bool = False  # a list of strings, whose one size is its length


@dataclasses.dataclass(slots=True)
class BatchShapes:
    shapes: list[Shape] = dataclasses.field(default_factory=list)
    elements: int = 0  # of all tensors together

    @classmethod
    def of(cls, batch: Any) -> "BatchShapes":
        found = cls()
        found.add(batch, None, _MAX_DEPTH)
        return found

    @property
    def batch_size(self) -> int | None:
        """The first tensor's first dimension, or else the length of a list of strings."""
        tensors_first = sorted((shape for shape in self.shapes if shape.sizes), key=lambda shape: shape.is_text)
        return tensors_first[0].sizes[0] if tensors_first else None

    def __str__(self) -> str:
        texts = []
        for key, sizes, is_text in self.shapes:
            text = f"{sizes[0]} strings" if is_text else str(list(sizes))
            texts.append(f"{key}: {text}" if type(key) is str else text)
        return ", ".join(texts)

    def add(self, value: Any, key: Any, depth: int) -> None:
        kind = type(value)
        items: Any
        if issubclass(kind, Tensor):
            if not value.is_nested:  # that has no shape
                self.shapes.append(Shape(key, shape := value.shape))
                self.elements += shape.numel()
            return
        if issubclass(kind, list | tuple):
            if value and type(value[0]) is str:
                self.shapes.append(Shape(key, (len(value),), is_text=True))
            items = enumerate(value)
        elif issubclass(kind, dict) or isinstance(value, UserDict):
            items = value.items()
        elif dataclasses.is_dataclass(kind):
            items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
        else:
            return
        if depth and len(self.shapes) < _MAX_ITEMS:
            for name, item in islice(items, _MAX_ITEMS):
                self.add(item, name, depth - 1)

"""Gives tensors numbers, so that a sample can say which tensors still exist without referring to any."""

import itertools
import weakref

from torch import Tensor


class Marks:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._marked: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by id

    def of(self, tensor: Tensor) -> int:
        if id(tensor) in self._marked:
            reference, mark = self._marked[id(tensor)]
            if reference() is tensor:  # and not an earlier one with the same id
                return mark
        mark = next(self._numbers)
        self._marked[id(tensor)] = weakref.ref(tensor), mark
        return mark

    def alive(self) -> frozenset[int]:
        self._marked = {key: (tensor, mark) for key, (tensor, mark) in self._marked.items() if tensor() is not None}
        return frozenset(mark for _, mark in self._marked.values())

"""A walk through one container can pause, so that a large one does not take the time of all others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_MAX_REMEMBERED = 1024  # containers. Nothing tells us when one is freed, so their entries would pile up.


class _Known(NamedTuple):
    path: str
    items: int


# By the id of a large container: how many of its first items held no tensor. The next scan goes on from there.
_without_tensors: dict[int, _Known] = {}


@dataclass(slots=True)
class ContainerWalk:
    key: int
    size: int
    items: Iterator[Any]
    path: Any
    depth: int
    position: int = 0
    empty_items: int = 0  # at its start

    def remember(self) -> None:
        if len(_without_tensors) >= _MAX_REMEMBERED:
            _without_tensors.clear()
        _without_tensors[self.key] = _Known(str(self.path), self.empty_items)


def items_without_tensors(key: int, path: object, size: int) -> int:
    known = _without_tensors.get(key)
    if known and known.items <= size and known.path == str(path):
        return known.items
    return 0


def forget_containers() -> None:
    _without_tensors.clear()

"""Goes from objects to all that they refer to, within limits of time and memory, and runs none of the user's code."""

import gc
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, islice, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_OBJECTS = 1_500_000  # each takes about 30 bytes here
NO_PARENT = -1
_BATCH = 50_000  # references. A container with more gives its newest at once, and the rest after all other objects.
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, deque, set, frozenset)


class IdSet:
    """This set holds ids in a tenth of the memory of Python's own."""

    def __init__(self) -> None:
        self._sorted: NDArray[np.uint64] = np.zeros(1, np.uint64)
        self._recent: set[int] = set()

    def lacks(self, ids: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Returns the positions of the ids that are not in the set."""
        at = np.searchsorted(self._sorted, ids, "right") - 1
        positions = np.flatnonzero(self._sorted[at] != ids)
        is_recent = np.fromiter(map(self._recent.__contains__, ids[positions].tolist()), bool, len(positions))
        return np.extract(~is_recent, positions)

    def update(self, ids: Iterable[int]) -> None:
        self._recent.update(ids)
        if len(self._recent) > _BATCH:
            self._sorted = np.concatenate([self._sorted, np.sort(np.fromiter(self._recent, np.uint64))])
            self._sorted.sort(kind="stable")  # which merges the two runs
            self._recent.clear()


class Reach:
    """A reach grows breadth first. ``objects`` has all that was reached, and ``parents`` where each came from.

    A parent is a position in ``objects``.

    Args:
        is_wanted: Tells the objects that are worth keeping and following from the leaves.
    """

    def __init__(self, deadline: float, is_wanted: Callable[[Any], bool]) -> None:
        self._deadline = deadline
        self._is_wanted = is_wanted
        self.objects: list[Any] = []
        self.parents = array("i")
        self.ids = IdSet()
        self.references = 0  # that were looked at
        self.is_cut_short = False
        self._next = 0
        self._rests: list[tuple[int, Iterator[Any]]] = []  # of large containers
        self._containers: dict[int, Any] = {}  # the built-in container that a class derives from, by the class's id

    def add(self, values: list[Any], parents: Iterable[int], keeps: Callable[[Any], bool] | None = None) -> range:
        """Returns the positions of those that are new."""
        fresh = self.ids.lacks(np.fromiter(map(id, values), np.uint64, len(values))).tolist()
        parents = list(islice(parents, len(values)))
        first = len(self.objects)
        new: dict[int, int] = {}
        for at in fresh:
            new.setdefault(id(values[at]), at)
        kept = [at for at in new.values() if not keeps or keeps(values[at])]
        self.ids.update(id(values[at]) for at in kept)
        self.objects += map(values.__getitem__, kept)
        self.parents.extend(map(parents.__getitem__, kept))
        return range(first, len(self.objects))

    def follow(self, keeps: Callable[[Any], bool] | None = None, *, to_the_end: bool = False) -> Iterator[range]:
        """Yields the positions of new objects, some at a time.

        With ``to_the_end``, it goes through the rest of each large container too.
        """
        while self._next < len(self.objects) or (to_the_end and self._rests):
            if time.perf_counter() > self._deadline or len(self.objects) > MAX_OBJECTS:
                self.is_cut_short = True
                return
            if self._next < len(self.objects):
                values, parents = self._referents()
            else:
                values, parents = self._more_of_a_container()
            self.references += len(values)
            wanted = list(map(self._is_wanted, values))
            yield self.add(list(compress(values, wanted)), compress(parents, wanted), keeps)

    def forget(self) -> None:
        """Lets go of all objects. Only their ids stay."""
        self.objects = []
        self.parents = array("i")
        self._rests = []

    def _referents(self) -> tuple[list[Any], Iterable[int]]:
        values: list[Any] = []
        counts: list[int] = []
        first = self._next
        containers = self._containers
        referents = gc.get_referents
        for each in self.objects[first : first + _BATCH]:
            kind = id(type(each))
            if kind not in containers:
                containers[kind] = next((base for base in _CONTAINERS if issubclass(type(each), base)), None)
            base = containers[kind]
            if base and base.__len__(each) > _BATCH:
                items = _newest_first(base, each)
                self._rests.append((first + len(counts), items))
                found = _some_of(items)
            else:
                found = referents(each)
            values += found
            counts.append(len(found))
            if len(values) > _BATCH:
                break
        self._next += len(counts)
        return values, np.repeat(np.arange(first, self._next), counts).tolist()

    def _more_of_a_container(self) -> tuple[list[Any], Iterable[int]]:
        parent, items = self._rests.pop(0)
        if values := _some_of(items):
            self._rests.append((parent, items))
        return values, repeat(parent)


def _newest_first(base: Any, container: Any) -> Iterator[Any]:
    if base is dict:
        return chain.from_iterable(reversed(dict.items(container)))
    items: Iterator[Any] = getattr(base, "__reversed__", base.__iter__)(container)
    return items


def _some_of(items: Iterator[Any]) -> list[Any]:
    try:
        return list(islice(items, _BATCH))
    except RuntimeError:  # another thread has changed the container
        return []

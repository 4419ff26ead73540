"""Lists objects through the garbage collector, without running it or any of the user's code."""

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat, starmap
from operator import and_, is_not
from typing import Any

import numpy as np

from lightning_memviz.capture.scan.reach import Reach

_MAX_UNSEEN = 2_000_000  # objects that the search has not come to. Listing more would take too much memory.
_MAX_CANDIDATES = 200_000  # each takes about 250 bytes here


def instances_of(kinds: Sequence[type]) -> list[Any]:
    """Returns the instances of these very classes. Each refers to its class, and each class makes the search slower."""
    wanted = set(map(id, kinds))
    return [each for each in gc.get_referrers(*kinds) if id(type(each)) in wanted]


def with_subclasses(*bases: type) -> list[type]:
    kinds: dict[int, type] = {}
    pending: list[Any] = list(bases)
    while pending:
        kind = pending.pop()
        kinds[id(kind)] = kind
        pending += type.__subclasses__(kind)
    return list(kinds.values())


def garbage(reach: Reach) -> dict[int, Any] | None:
    """Returns the objects that only reference cycles keep alive, by id, or None if too many were not reached to tell.

    As the collector does, it takes an object that has more references than can be seen for one that is in use.
    """
    candidates = _unreached_ids(reach)
    if candidates is None:
        return None

    def is_a_candidate(objects: list[Any]) -> Iterable[bool]:
        is_no_tuple = map(is_not, map(type, objects), repeat(tuple))
        return map(and_, is_no_tuple, map(candidates.__contains__, map(id, objects)))

    unreached = {id(each): each for each in _select(is_a_candidate)}
    pending = list(unreached)
    seen_references = dict.fromkeys(unreached, 0)
    for key in pending:  # grows by the tuples that these hold
        for child in gc.get_referents(unreached[key]):
            if type(child) is tuple and id(child) in candidates and id(child) not in unreached:
                unreached[id(child)] = child
                seen_references[id(child)] = 0
                pending.append(id(child))
            if id(child) in unreached:
                seen_references[id(child)] += 1
    child = None  # this variable would count as a reference
    ours = _references({0: []}, 0)  # those that the counting itself makes
    in_use = [key for key, count in seen_references.items() if _references(unreached, key) - ours > count]
    while in_use:
        used = unreached.pop(in_use.pop(), None)
        if used is not None:
            in_use += filter(unreached.__contains__, map(id, gc.get_referents(used)))
    return unreached


def _unreached_ids(reach: Reach) -> set[int] | None:
    """Returns the ids of the objects that the collector tracks and the search did not reach, or None if too many."""
    if sys.getallocatedblocks() - reach.references > _MAX_UNSEEN:
        return None
    # As in `_select`, the list of all objects lives only within one call of native code.
    ids = np.fromiter(map(id, chain.from_iterable(starmap(gc.get_objects, [()]))), np.uint64)
    unreached: set[int] = set()
    for start in range(0, len(ids), _MAX_CANDIDATES):
        part = ids[start : start + _MAX_CANDIDATES]
        unreached.update(part[reach.ids.lacks(part)].tolist())
        if len(unreached) > _MAX_CANDIDATES:
            return None
    return unreached


def _references(objects: dict[int, Any], key: int) -> int:
    return sys.getrefcount(objects[key])


def _select(test: Callable[[list[Any]], Iterable[bool]]) -> list[Any]:
    """Returns the objects that pass a test, among all that the collector tracks.

    ``test`` must be lazy, and made of built-in functions alone.

    Another thread may be filling a tuple, and fails if we hold a reference to that. So the list of all objects is made,
    filtered and dropped within one call of native code, during which no other thread runs.
    """
    everything: list[Any] = []
    fill: Iterable[Any] = filter(None, map(everything.extend, starmap(gc.get_objects, [()])))
    found: list[Any] = []
    found.extend(chain(fill, compress(everything, test(everything)), filter(None, map(list.clear, [everything]))))
    chosen = [each for each in found if each is not found]
    found.clear()  # it may have chosen itself
    return chosen

"""Caches results by class, and keeps no class alive.

A class can hold a whole model. torch makes one for each parametrized module, and a script's class leads through its
methods to all of the script's variables.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def cache_by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    """Caches a function of one class.

    The result must not refer to the class. The key is its id, since a metaclass may have its own ``__hash__``.
    """
    cache: dict[int, tuple[weakref.ref[type], _Result]] = {}

    @functools.wraps(function)
    def cached(kind: type) -> _Result:
        key = id(kind)
        entry = cache.get(key)
        if not entry:
            forget = functools.partial(cache.pop, key)
            entry = weakref.ref(kind, forget), function(kind)
            cache[key] = entry
        _, result = entry
        return result

    return cached

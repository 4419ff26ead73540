"""A cache by class that keeps no class alive.

torch makes a class for each parametrized module, and that class holds the module. An ordinary cache would keep every
model of a sweep.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def cache_by_class(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """For a function whose first argument is a class. Only classes that live for good anyway are cached."""
    cache: dict[Hashable, tuple[type, _Result]] = {}  # the class is held, so that its id is not used again

    @functools.wraps(function)
    def cached(kind: type, *arguments: Hashable) -> _Result:
        if entry := cache.get((id(kind), arguments)):
            _, result = entry
            return result
        result = function(kind, *arguments)
        if _lives_for_good(kind):
            cache[id(kind), arguments] = kind, result
        return result

    return cached


def _lives_for_good(kind: type) -> bool:
    module, name, flags = (type.__getattribute__(kind, each) for each in ("__module__", "__name__", "__flags__"))
    made_at_run_time = flags & 1 << 9
    members: Any = getattr(sys.modules.get(module), "__dict__", {}) if type(module) is str else {}
    return not made_at_run_time or members.get(name) is kind

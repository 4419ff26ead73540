"""The only code that replaces an attribute of another library. `make patches` lists all that it can touch.

Each target is declared as a constant, beside the code that patches it. It is patched once its module has been
imported. A target that is missing costs one warning, and never the job.

The replacements are plain functions, and not wrapt's proxies, which can be neither pickled nor traced by Dynamo.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

import wrapt

from lightning_memviz import debug
from lightning_memviz.guard import Guard, warn

Function = Callable[..., Any]


@dataclass(frozen=True)
class Target:
    """A target is an attribute of another library's that we replace.

    Args:
        name: Its path within the module, such as ``Optimizer.__init__``.
        purpose: Completes the sentence "We patch it in order to ...".
        is_optional: Only some of the releases that we support have it, so nobody is warned if it is missing.
    """

    module: str
    name: str
    purpose: str
    is_optional: bool = False

    def __post_init__(self) -> None:
        TARGETS[self.module, self.name, self.purpose] = self

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def resolve(self, module: ModuleType) -> tuple[Any, str, Any]:
        """Returns the attribute's owner, its name and its value. Raises ``AttributeError`` if it is missing."""
        found: tuple[Any, str, Any] = wrapt.resolve_path(module, self.name)
        return found


TARGETS: dict[tuple[str, str, str], Target] = {}  # all that have been declared so far


class Patch:
    """A patch is one replacement of a target. ``make`` gets the attribute's value, and returns the new one."""

    def __init__(self, target: Target, make: Callable[[Any], Any]) -> None:
        self.target, self.make = target, make
        self.is_active = True
        self._attribute: _Attribute | None = None

    def apply_once_imported(self) -> "Patch":
        when_imported(self.target.module, self._apply)
        return self

    def undo(self) -> None:
        """Puts the original back. If somebody else has wrapped our replacement since, that only passes calls on."""
        self.is_active = False
        if self._attribute:
            self._attribute.remove(self)
            self._attribute = None

    def _apply(self) -> None:
        if not self.is_active:
            return
        try:
            owner, name, value = self.target.resolve(sys.modules[self.target.module])
        except AttributeError:
            _warn_of_missing(self.target)
            return
        attribute = _patched.get(str(self.target))
        if not attribute or attribute.owner is not owner or attribute.latest is not value:
            attribute = _patched[str(self.target)] = _Attribute(owner, name, value)
        debug.log("patch", f"{self.target}, to {self.target.purpose}")
        attribute.add(self)
        self._attribute = attribute


class _Attribute:
    """One attribute with its patches, which can be undone in any order."""

    def __init__(self, owner: Any, name: str, original: Any) -> None:
        self.owner, self._name = owner, name
        self._original = self.latest = original
        self._patches: list[Patch] = []

    def add(self, patch: Patch) -> None:
        self._patches.append(patch)
        self._set(patch.make(self.latest))

    def remove(self, patch: Patch) -> None:
        self._patches.remove(patch)
        if vars(self.owner).get(self._name) is not self.latest:
            return
        value = self._original
        for remaining in self._patches:
            value = remaining.make(value)
        self._set(value)

    def _set(self, value: Any) -> None:
        self.latest = value
        setattr(self.owner, self._name, value)


_patched: dict[str, _Attribute] = {}  # by the target's full name


def when_imported(module: str, action: Callable[[], None]) -> None:
    """Has the action called now, or right after that module has been imported. An error in it costs one warning."""
    if module in sys.modules:
        Guard().run(action)
    else:
        wrapt.register_post_import_hook(lambda imported: Guard().run(action), module)


def replace(target: Target, make: Callable[[Any], Any]) -> Patch:
    """Replaces any attribute. ``make`` gets its value, and returns the new one."""
    return Patch(target, make).apply_once_imported()


def wrap(target: Target, wrapper: Function) -> Patch:
    """Replaces a function or a method. The wrapper gets the original, and then the arguments of the call."""

    def make(original: Any) -> Any:
        if isinstance(original, staticmethod | classmethod):
            return type(original)(make(original.__func__))

        @functools.wraps(original)
        def call_original(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

        @functools.wraps(original)
        def relay(*args: Any, **kwargs: Any) -> Any:
            if patch.is_active:
                return wrapper(call_original, *args, **kwargs)
            return original(*args, **kwargs)

        return relay

    patch = Patch(target, make)
    return patch.apply_once_imported()


def before(target: Target, listener: Function) -> Patch:
    """Has the listener called with the arguments of each call, before the call. An error in it costs one warning."""
    guard = Guard()

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        guard.run(listener, *args, **kwargs)
        return original(*args, **kwargs)

    return wrap(target, call)


def after(target: Target, listener: Function) -> Patch:
    """As ``before``, for each call that has returned."""
    guard = Guard()

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        guard.run(listener, *args, **kwargs)
        return result

    return wrap(target, call)


def pass_on(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call on the script's behalf, so that an error of that very call is not taken for ours."""
    return function(*args, **kwargs)


def only_relays(frame: FrameType) -> bool:
    """Tells whether an error that arose in that frame came from a call of the script's, which it had passed on."""
    return frame.f_code in relaying_code()


def relaying_code() -> list[CodeType]:
    """Returns the code of the functions here that stand between a caller and the original."""
    found = [function.__code__ for function in (wrap, before, after, pass_on)]
    for code in found:  # grows as we go
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


@functools.cache
def _warn_of_missing(target: Target) -> None:
    if not target.is_optional:
        library = target.module.partition(".")[0]
        warn(f"cannot {target.purpose}, because this version of {library} has no {target}. The job goes on.")

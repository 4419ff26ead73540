"""The heap search: finds who holds the tensors that a tensor scan does not reach. It is slow, so it must stay rare."""

import dis
import functools
import gc
import itertools
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_memviz.capture.scan.reach import NO_PARENT, Reach
from lightning_memviz.capture.scan.walker import attributes_of
from lightning_memviz.capture.torch_private.autograd import function_of
from lightning_memviz.capture.torch_private.modules import module_contents
from lightning_memviz.frames import (
    is_frameworks,
    is_frameworks_module,
    is_installed,
    is_model_code,
    running_frames,
    variables,
)
from lightning_memviz.model.growth import Holder

MAX_SECONDS = 3.0
_CACHE = type(functools.lru_cache(abs))
_KEEPERS: tuple[type, ...] = (itertools.cycle, type(itertools.tee(())[0]), types.TracebackType, types.GeneratorType)
_UNUSUAL = dict(zip(map(id, _KEEPERS), ("cycle", "tee", "traceback", "generator"), strict=True))
_MAX_NAMES = 5000  # a larger dict is data, and holds no attributes


def deadline() -> float:
    """For a search that begins now."""
    return time.perf_counter() + MAX_SECONDS


class Search:
    """Goes through all that can be reached. It begins with the user's variables, and comes to the libraries' last.

    The steps give positions in ``reach.objects``, some at a time.
    """

    def __init__(self, roots: list[tuple[str, Any]], ends_at: float, is_wanted: Callable[[Any], bool] = gc.is_tracked):
        self._roots = roots
        self.reach = Reach(ends_at, is_wanted)
        self.reach.ids.update(id(_namespace(module)) for module in _modules().values())  # their variables are roots
        self.is_complete = False
        self._names: dict[int, tuple[str, bool]] = {}  # of the roots, by id
        self._library_code: dict[int, Any] = {}

    def from_users(self) -> Iterator[range]:
        yield self._add([*self._roots, *_variables(users=True)], self._is_users)
        yield from self.reach.follow(self._is_users)

    def from_large_containers(self) -> Iterator[range]:
        """What the first step left for later. The libraries' step includes it."""
        return self.reach.follow(self._is_users, to_the_end=True)

    def from_libraries(self) -> Iterator[range]:
        code = ((_name_of_code(each), each) for each in self._library_code.values())
        yield self._add([*_variables(users=False), *code])
        yield from self.reach.follow(to_the_end=True)
        self.is_complete = not self.reach.is_cut_short

    def forget(self) -> None:
        """Let go of all objects. Only their ids stay."""
        self._roots, self._library_code = [], {}
        self.reach.forget()

    def holders_of(self, positions: Iterable[int]) -> Iterator[Holder]:
        objects, parents = self.reach.objects, self.reach.parents
        by_container: dict[int, Holder] = {}
        for position in positions:
            if not (holder := by_container.get(parent := parents[position])):
                route = [position]
                while parents[route[-1]] != NO_PARENT:
                    route.append(parents[route[-1]])
                root, is_users = self._names[id(objects[route[-1]])]
                path, is_whole = _path(root, map(objects.__getitem__, reversed(route)))
                kinds = (_UNUSUAL.get(id(type(objects[at]))) for at in reversed(route))
                holder = Holder(path, root, _class_name(objects[route[-1]]), is_users, next(filter(None, kinds), ""))
                by_container.update({} if is_whole else {parent: holder})
            yield holder

    def _add(self, roots: list[tuple[str, Any]], keeps: Callable[[Any], bool] | None = None) -> range:
        names = {id(value): name for name, value in reversed(roots)}
        added = self.reach.add([value for _, value in roots], itertools.repeat(NO_PARENT), keeps)
        self._names.update((key := id(self.reach.objects[at]), (names[key], keeps is not None)) for at in added)
        return added

    def _is_users(self, value: Any) -> bool:
        """The libraries' code is put aside for the second step."""
        if is_libraries := callable(value) and (id(value) in self._library_code or _is_library_code(value)):
            self._library_code[id(value)] = value
        return not is_libraries


def variables_in_use() -> set[str]:
    """The globals and enclosing variables that the user's functions refer to, but for the calls that are running."""
    frames = running_frames()
    scopes = {
        id(f.f_globals): f.f_globals for f in frames if not (is_installed(f.f_code.co_filename) or is_frameworks(f))
    }
    codes = {each.__code__ for each in gc.get_referrers(*scopes.values()) if type(each) is types.FunctionType}
    names: set[str] = set()
    for code in codes - {frame.f_code for frame in frames}:
        names.update(code.co_freevars)
        names.update(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return names


def owner_names(tensors: list[Any], garbage: dict[int, Any]) -> list[str]:
    """For each tensor, the nearest object of the user's that holds it."""
    owner = {key: name for key, each in garbage.items() if (name := _as_the_user_knows(each))}
    pending = deque(map(garbage.__getitem__, owner))
    while pending:
        for child in gc.get_referents(parent := pending.popleft()):
            if id(child) in garbage and id(child) not in owner:
                owner[id(child)] = owner[id(parent)]
                pending.append(child)
    return [owner.get(id(tensor), "") for tensor in tensors]


def context_name(context: Any) -> str | None:
    """If it is the ``ctx`` of a user's autograd function: such as `Squash.ctx.result`, by its largest tensor."""
    function = function_of(type(context))
    if not function or is_frameworks_module(function.__module__):
        return None
    kept = {name: each.numel() for name, each in attributes_of(context).items() if issubclass(type(each), Tensor)}
    return ".".join([function.__name__, "ctx", *sorted(kept, key=kept.__getitem__)[-1:]])


def _as_the_user_knows(value: Any) -> str | None:
    kind = type(value)
    if kind is types.FrameType:
        return f"the variables of {value.f_code.co_name}" if is_model_code(value) else None
    if kind is types.FunctionType:
        return None if _is_library_code(value) else f"the closure {value.__name__}"
    return context_name(value) if is_frameworks_module(_module_of(value), or_standard=True) else _class_name(value)


def _path(root: str, route: Iterable[Any]) -> tuple[str, bool]:
    """Also whether it names the last object itself."""
    path, names = root, None
    for parent, child in itertools.pairwise(route):
        kind = type(parent)
        if kind is _CACHE:
            return f"{path} (an lru_cache)", False
        if kind is types.FunctionType and child is not parent.__dict__:
            return f"{path} (its closure or default arguments)", False
        if kind is types.MethodType:
            continue
        names = names or _attributes(parent)
        if name := next((name for name, value in names.items() if value is child and type(name) is str), None):
            path, names = f"{path}.{name}", None
        elif not (names and issubclass(type(child), dict) and not issubclass(kind, list | tuple | set | deque)):
            return path, False  # otherwise the child is the dict of those attributes
    return path, True


def _attributes(value: Any) -> dict[str, Any]:
    if type(value) is types.FunctionType:
        return dict(value.__dict__)
    if issubclass(type(value), type):
        return dict(type.__getattribute__(value, "__dict__"))
    if issubclass(type(value), nn.Module):
        state = object.__getattribute__(value, "__dict__")
        plain = {name: each for name, each in state.items() if not any(each is held for held in module_contents(state))}
        return functools.reduce(lambda found, held: {**found, **held}, module_contents(state), plain)
    found = attributes_of(value)
    return found if len(found) < _MAX_NAMES else {}


def _variables(*, users: bool) -> Iterator[tuple[str, Any]]:
    """The globals of modules, and the variables of the calls that are running on this thread."""
    for name, module in _modules().items():
        namespace = _namespace(module)
        file = namespace.get("__file__")
        if (
            name == "__main__" or (type(file) is str and not is_installed(file) and not is_frameworks_module(name))
        ) == users:
            prefix = "" if name == "__main__" else f"{name}."
            yield from ((f"{prefix}{key}", value) for key, value in list(namespace.items()))
    for frame in running_frames():
        is_users = not is_installed(frame.f_code.co_filename) and not is_frameworks(frame)
        if is_users == users:
            yield from variables(frame).items()
            if is_users:  # runpy and notebooks run code whose globals belong to no module
                yield from list(frame.f_globals.items())


def _modules() -> dict[str, Any]:
    return {name: each for name, each in list(sys.modules.items()) if issubclass(type(each), types.ModuleType)}


def _namespace(module: Any) -> dict[str, Any]:
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


def _is_library_code(value: Any) -> bool:
    """A library's class or function leads to all of that library."""
    kind = type(value)
    if kind is types.FunctionType:
        return is_installed(value.__code__.co_filename)
    if not issubclass(kind, type):
        return False
    module = sys.modules.get(str(type.__getattribute__(value, "__module__")))
    file = _namespace(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return module is not sys.modules.get("__main__") and (type(file) is not str or is_installed(file))


def _name_of_code(value: Any) -> str:
    return str(
        value.__qualname__ if type(value) is types.FunctionType else type.__getattribute__(value, "__qualname__")
    )


def _module_of(value: Any) -> Any:
    return type.__getattribute__(type(value), "__module__")


def _class_name(value: Any) -> str:
    return str(type.__getattribute__(type(value), "__name__"))

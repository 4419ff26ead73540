"""Finds the tensors that the user's objects hold, by path, without running any of the user's code.

That rules out ``isinstance`` (it asks a proxy for ``__class__``), ``getattr``, and a container's own iterator.
"""

import itertools
import json
import time
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_memviz.capture.class_cache import cache_by_class
from lightning_memviz.capture.scan.containers import ContainerWalk, forget_containers, items_without_tensors
from lightning_memviz.capture.torch_private.autograd import MAX_VISITED_NODES, saved_by
from lightning_memviz.capture.torch_private.modules import MODULE_INTERNALS, WRAPPER_STATE, module_contents
from lightning_memviz.guard import raise_if_from_a_signal
from lightning_memviz.model.quoting import mask_tokens

MAX_SECONDS = 0.25  # of one scan, for which the training waits
_MIN_STEPS = 5000  # are always taken, since a pause of the garbage collector must not cut a small scan short
_STEPS_A_LOOK = 16  # at the clock, which is too slow to read at each step
_MAX_DEPTH = 24  # the walk is recursive, and a chain of objects may be of any length
_MAX_NAMED_KEYS = 32  # a larger dict has one path, like a list
_LARGE = 1000  # a container with more items may be a data set, so its ends are tried first
_PROBE = 16  # the items that are tried at each end
_STEPS_A_TURN = 4000  # then a container waits, so that the others get some of the time
_CHEAP_STEPS = 20_000  # a scan this short is repeated in full, since an old item may be given a tensor
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
_SEQUENCES = (list, tuple, deque, set, frozenset)
_CONTAINERS = frozenset({dict, *_SEQUENCES})  # these very types, whose truth is no code of the user's
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.FrameType)
_NATIVE = (types.GetSetDescriptorType, types.MemberDescriptorType)
_EXCLUDED_PACKAGES = tuple(
    f"{name}."
    for name in ["lightning_memviz", "logging", "threading", "multiprocessing", "pandas", "matplotlib", "IPython"]
)

# Paths whose graph was too large to visit. It may be growing, and visits to its newer parts would add up.
_endless_graphs: set[str] = set()


class AttributePath:
    """A path tells where something was found. All that lies below a list's items shares the list's path."""

    __slots__ = ("bounded", "closed", "key", "layer", "owner", "parent", "root")

    def __init__(self, parent: "AttributePath | None", key: str, owner: Any = None, layer: str | None = None) -> None:
        self.parent = parent
        self.key = key  # an attribute of `owner`, or without one a dict's key or a root's name
        self.owner = owner
        self.layer = layer  # set on modules of the model
        self.root: str = key
        self.closed = False  # it is a container's, and all that lies below shares it
        self.bounded: bool = False  # inside a deque with a maximum length
        if parent:
            self.root = parent.root
            self.bounded = parent.bounded

    def lineage(self) -> Iterator["AttributePath"]:
        path: AttributePath | None = self
        while path:
            yield path
            path = path.parent

    def __str__(self) -> str:
        return self._text(whole=True)

    def in_model(self) -> tuple[str, str]:
        """Returns the layer that holds this path, and the rest of the path."""
        rest = self._text(whole=False)
        for path in self.lineage():
            if path.layer is not None:
                return path.layer, rest
        return "", rest

    def _text(self, *, whole: bool) -> str:
        steps = []
        for path in self.lineage():
            if path.layer is not None and not whole:
                break
            if path.parent is not None and path.owner is None:  # a dict's key
                quoted = json.dumps(mask_tokens(path.key), ensure_ascii=False)
                steps.append(f"[{quoted}]")
            else:
                steps.append(f".{path.key}")
        return "".join(reversed(steps)).removeprefix(".")


@dataclass
class Walked:
    nodes: Counter[AttributePath] = field(default_factory=Counter)  # of autograd graphs
    long_graphs: list[AttributePath] = field(default_factory=list)  # too long to visit
    unfinished: list[AttributePath] = field(default_factory=list)  # where time ran out
    partial: list[ContainerWalk] = field(default_factory=list)  # the containers among those


class _OutOfTime(Exception):
    pass


class Walker:
    """Calls ``visit(tensor, path, in_graph)`` for each tensor, and for what its autograd graph keeps alive."""

    def __init__(
        self, visit: Callable[[Tensor, AttributePath, bool], None], skip: Iterable[Any] = (), *, graphs: bool = True
    ) -> None:
        self._visit = visit
        self._graphs = graphs
        self._seen: dict[int, Any] = {id(each): each for each in skip}  # held, so that no id is reused
        self._deadline = time.perf_counter() + MAX_SECONDS
        self._steps = 0
        self._found = 0  # tensors
        self._classes: dict[int, Any] = {}  # by id
        self._paused: deque[ContainerWalk] = deque()
        self.walked = Walked()

    def walk(self, roots: Iterable[tuple[AttributePath, Any]], modules_of_model: Iterable[Any] = ()) -> None:
        """Walks from these roots.

        Each root is reached only under its own name. Large containers come last, and take turns.
        """
        fresh = []
        modules = {id(each): each for each in modules_of_model}
        for path, value in roots:
            if id(value) not in self._seen and (id(value) not in modules or path.layer is not None):
                self._seen[id(value)] = value
                fresh.append((path, value))
        self._seen.update(modules)
        for path, value in fresh:
            self._until_deadline(path, self._enter, value, path, 0)
        while self._paused:
            walk = self._paused.popleft()
            if not self._until_deadline(walk.path, self._take_turn, walk):
                self.walked.partial.append(walk)
            if self._steps > _CHEAP_STEPS or self.walked.unfinished:
                walk.remember()

    def _until_deadline(self, path: AttributePath, function: Callable[..., None], *args: Any) -> bool:
        try:
            function(*args)
        except (_OutOfTime, RuntimeError) as error:
            if type(error) is not _OutOfTime and "during iteration" not in str(error):  # by another thread
                raise
            self.walked.unfinished.append(path)
            return False
        return True

    def _take_turn(self, walk: ContainerWalk) -> None:
        found = self._found
        last_step = self._steps + _STEPS_A_TURN
        for item in walk.items:
            self._tick()
            paused = len(self._paused)
            is_known = id(item) in self._seen  # its tensors would not be found again
            if type(item) not in _ATOMS:
                self._follow(item, walk.path, walk.depth)
            is_empty = self._found == found and len(self._paused) == paused and not is_known
            if is_empty and walk.empty_items == walk.position:
                walk.empty_items += 1
            walk.position += 1
            if self._steps > last_step:
                self._paused.append(walk)
                return

    def _tick(self) -> None:
        self._steps += 1
        if self._steps > _MIN_STEPS and self._steps % _STEPS_A_LOOK == 0 and time.perf_counter() > self._deadline:
            raise _OutOfTime

    def _follow(self, value: Any, path: AttributePath, depth: int) -> None:
        if id(value) not in self._seen and depth < _MAX_DEPTH:
            self._seen[id(value)] = value
            self._enter(value, path, depth + 1)

    def _each(self, items: Iterable[Any], path: AttributePath, depth: int) -> None:
        for item in items:
            self._tick()
            if type(item) not in _ATOMS:
                self._follow(item, path, depth)

    def _enter(self, value: Any, path: AttributePath, depth: int) -> None:
        kind: Any = type(value)
        if id(kind) not in self._classes:
            self._classes[id(kind)] = _shape_of(kind)
        base, dict_slot, slots = self._classes[id(kind)]
        if base is Tensor:
            self._found += 1
            self._visit(value, path, False)
            if self._graphs:
                self._graph(value, path)
            return
        if base is dict:
            self._mapping(value, path, depth)
        elif base in _SEQUENCES and base.__len__(value):
            bounded = base is deque and deque.maxlen.__get__(value) is not None
            self._collection(id(value), base.__len__(value), _iterator_of(base, value), path, depth, bounded=bounded)
        if dict_slot is not None:
            state = _read(dict_slot, value)
            if issubclass(type(state), dict):
                self._attributes(value, state, path, depth, is_module=base is nn.Module)
        if slots:
            in_slots = {name: _read(slot, value) for name, slot in slots}
            self._attributes(value, in_slots, path, depth, is_module=False)

    def _attributes(
        self, owner: Any, state: dict[str, Any], path: AttributePath, depth: int, *, is_module: bool
    ) -> None:
        for name, value in list(dict.items(state)):
            kind = type(value)
            if kind in _ATOMS or (kind in _CONTAINERS and not value) or id(value) in self._seen:
                continue
            if type(name) is not str or (is_module and name in MODULE_INTERNALS) or name.startswith(WRAPPER_STATE):
                continue
            self._tick()
            if path.closed:
                self._follow(value, path, depth)
            else:
                self._follow(value, AttributePath(path, name, owner), depth)
        if is_module and path.layer is None:  # a module outside the model: an EMA copy, a callback's metric
            for held in module_contents(state):
                self._attributes(owner, held, path, depth, is_module=False)

    def _mapping(self, value: Any, path: AttributePath, depth: int) -> None:
        size = dict.__len__(value)
        if not path.closed and size <= _MAX_NAMED_KEYS and all(type(key) is str for key in dict.keys(value)):
            for key, item in list(dict.items(value)):
                if type(item) not in _ATOMS:
                    self._follow(item, AttributePath(path, key), depth)
        elif size:
            values = dict.values(value)
            self._collection(id(value), size, _iterator_of(type(values), values), path, depth, bounded=False)

    def _collection(
        self,
        key: int,
        size: int,
        iterate: Callable[[bool], Iterator[Any]],
        path: AttributePath,
        depth: int,
        *,
        bounded: bool,
    ) -> None:
        is_nested = path.closed
        if not is_nested:
            path = AttributePath(path.parent, path.key, path.owner, path.layer)
            path.closed = True
            path.bounded |= bounded
        if size <= _PROBE and is_nested:
            self._each(iterate(False), path, depth)
            return
        found = self._found
        if size > _LARGE:
            # A dataset of a million strings must cost nothing: go on only if there is a tensor near either end.
            for backwards in (False, True):
                self._each(itertools.islice(iterate(backwards), _PROBE), path, depth)
            if self._found > found:
                self._paused.append(ContainerWalk(key, size, iterate(False), path, depth))
            return
        # The last item is always looked at, since a list that is trimmed keeps its length.
        start = min(items_without_tensors(key, path, size), size - 1)
        items = itertools.islice(iterate(False), start, None)
        self._take_turn(ContainerWalk(key, size, items, path, depth, position=start, empty_items=start))

    def _graph(self, tensor: Tensor, path: AttributePath) -> None:
        pending = [node_of(tensor)]
        if pending[0] is None:
            return
        if _endless_graphs and str(path) in _endless_graphs:
            self.walked.long_graphs.append(path)
            return
        visited = 0
        while pending:
            node = pending.pop()
            if node is None or id(node) in self._seen:
                continue
            self._tick()
            self._seen[id(node)] = node
            self.walked.nodes[path] += 1
            visited += 1
            if visited > MAX_VISITED_NODES // 2:
                self.walked.long_graphs.append(path)
                if name := str(path):
                    _endless_graphs.add(name)
                return
            saved = saved_by(node)
            if saved and all(each is None for each in saved):
                continue  # backward has been through here, and so through all that lies behind
            for each in saved:
                if type(each) is tuple:
                    for inner in each:
                        if issubclass(type(inner), Tensor):
                            self._visit(inner, path, True)
                elif issubclass(type(each), Tensor):
                    self._visit(each, path, True)
            pending.extend(following for following, _ in node.next_functions)


def forget_earlier_runs() -> None:
    _endless_graphs.clear()
    forget_containers()


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object stores in its ``__dict__`` and slots. It is empty for code, and for a model's module."""
    base, dict_slot, slots = _shape_of(type(value))
    if base is nn.Module:
        return {}
    found: dict[str, Any] = {}
    if dict_slot is not None:
        state = _read(dict_slot, value)
        if type(state) is dict:
            found.update(state)
    for name, slot in slots:
        found[name] = _read(slot, value)
    return found


def _read(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except (AttributeError, TypeError):  # it is not set, or was borrowed from another class
        return None


def has_objects(module: nn.Module) -> bool:
    state = vars(module)
    own_values = map(state.get, state.keys() - MODULE_INTERNALS)
    return not _ATOMS.issuperset(map(type, own_values))


def node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError as error:  # a view whose base has changed since, as FSDP leaves on its modules
        raise_if_from_a_signal(error)
        return None


def _iterator_of(base: Any, value: Any) -> Callable[[bool], Iterator[Any]]:
    def iterate(backwards: bool) -> Iterator[Any]:
        if backwards and base is tuple:
            return iter(tuple.__getitem__(value, slice(-_PROBE, None)))
        if backwards and hasattr(base, "__reversed__"):
            return base.__reversed__(value)  # type: ignore[no-any-return]
        return base.__iter__(value)  # type: ignore[no-any-return]

    return iterate


def _shape_of(kind: type) -> tuple[Any, Any, list[tuple[str, Any]]]:
    """Returns the built-in kind of a class, and the interpreter's own descriptors for its ``__dict__`` and slots."""
    base, places = _descriptor_places(kind)
    slots = {}
    for name, index in places:
        ancestors = type.__getattribute__(kind, "__mro__")
        if index >= len(ancestors):  # its bases have changed
            continue
        slot = type.__getattribute__(ancestors[index], "__dict__").get(name)
        if type(slot) in _NATIVE:
            slots[name] = slot
    dict_slot = slots.pop("__dict__", None)
    return base, dict_slot, list(slots.items())


@cache_by_class
def _descriptor_places(kind: type) -> tuple[Any, list[tuple[str, int]]]:
    """Returns each descriptor as its name and its class's index in the MRO. The descriptor would hold that class."""
    module = type.__getattribute__(kind, "__module__")
    if issubclass(kind, _CODE) or (type(module) is str and f"{module}.".startswith(_EXCLUDED_PACKAGES)):
        return None, []
    base = next((each for each in (Tensor, nn.Module, dict, *_SEQUENCES) if issubclass(kind, each)), None)
    places: dict[str, int] = {}
    for index, ancestor in enumerate(type.__getattribute__(kind, "__mro__")):
        members = type.__getattribute__(ancestor, "__dict__")
        if type(members.get("__dict__")) in _NATIVE:
            places.setdefault("__dict__", index)
        if "__slots__" not in members:
            continue
        for name, slot in members.items():
            if type(slot) is types.MemberDescriptorType:
                places.setdefault(name, index)
    return base, list(places.items())

"""This module reads one run's layer names in another's terms, leaving out what adapters and wrappers put in."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.labels import PARAMETERS
from lightning_memviz.model.names import joined, parent_of
from lightning_memviz.model.view import TableView

_LONGEST_WRAPPER = 3  # in parts of a name; `base_model.model` has two
_MOST_WRAPPERS = 16  # each one costs a pass over all names
_FEWEST_VOTES = 2  # one name alone can match by chance
Parts = tuple[str, ...]


def translate(names: list[str], other: TracedBatch) -> list[str]:
    """Returns the names in the other run's terms: ``base_model.model.h.0.q.lora_A.default`` becomes ``h.0.q``.

    A layer that is simply new keeps its name.
    """
    names = _unwrapped(names, set(other.table.layers))
    translator = _Translator(names, other)
    return [translator.translate(name) for name in names]


class _Translator:
    """A translator follows each name down the other run's layers, and skips the parts that are not there."""

    def __init__(self, names: list[str], other: TracedBatch) -> None:
        layers = other.table.layers
        blocks = TableView(other.table).blocks
        self._own = set(names)
        self._known = set(layers)
        self._weighted = {layers[layer] for layer in blocks.layer[blocks.category == PARAMETERS].tolist()}
        self._parents = {parent_of(name) for name in layers if name}
        self._unmoved = (self._known - self._parents) & self._own  # leaves that both runs have under the same name

    def translate(self, name: str) -> str:
        if name in self._known:
            return name
        path = ""
        has_jumped = False
        skipped: list[str] = []
        for part in name.split("."):
            longer = f"{path}.{part}" if path else part
            if longer in self._known and not (skipped and longer in self._unmoved):
                if skipped:
                    has_jumped = True
                path = longer
                skipped = []
            elif part.isdigit() and path in self._parents:
                return name  # one more block of a stack
            else:
                skipped.append(part)
        if has_jumped and path in self._own:
            return name  # a second copy of a layer that this run has too
        is_leaf_with_weights = path in self._weighted and path not in self._parents
        if not skipped or is_leaf_with_weights:
            return path
        return joined(path, *skipped)


def _unwrapped(names: list[str], known: set[str]) -> list[str]:
    """Returns the names without their wrappers.

    A wrapper is the run of parts without which the most names are known. Its parts may also be real names.
    """
    absent = known - set(names)  # a teacher beside the student is no wrapper
    paths: list[Parts] = [tuple(name.split(".")) for name in names]
    for _ in range(_MOST_WRAPPERS):
        votes: Counter[_Wrapper] = Counter()
        for path in paths:
            votes.update(_possible_wrappers(path, known, absent))
        if not votes or max(votes.values()) < _FEWEST_VOTES:
            break
        wrapper = max(votes, key=lambda each: (votes[each], each.start))
        paths = [wrapper.removed_from(path) for path in paths]
    return [".".join(path) for path in paths]


class _Wrapper(NamedTuple):
    """A wrapper is the parts of ``prefix`` from ``start`` on."""

    prefix: Parts
    start: int

    def removed_from(self, path: Parts) -> Parts:
        end = len(self.prefix)
        if len(path) > self.start and path[:end] == self.prefix[: len(path)]:
            return path[: self.start] + path[end:]
        return path


def _possible_wrappers(path: Parts, known: set[str], absent: set[str]) -> Iterator[_Wrapper]:
    """Yields each run of parts without which an unknown name would be one of the absent names."""
    if ".".join(path) in known:
        return
    for end in range(1, len(path)):
        if ".".join(path[:end]) in known:
            continue
        for start in range(max(end - _LONGEST_WRAPPER, 0), end):
            has_number = any(part.isdigit() for part in path[start:end])
            if not has_number and ".".join(path[:start] + path[end:]) in absent:
                yield _Wrapper(path[:end], start)

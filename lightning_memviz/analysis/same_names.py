"""Reads one run's layer names in another's terms, leaving out what adapters and wrappers put in."""

from collections import Counter

from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.labels import PARAMETERS
from lightning_memviz.model.view import TableView

_LONGEST_WRAPPER = 3
_MOST_WRAPPERS = 16
Parts = tuple[str, ...]


def translate(names: list[str], other: TracedBatch) -> list[str]:
    """``base_model.model.h.0.q.lora_A.default`` becomes ``h.0.q``. A layer that is simply new keeps its name."""
    known = set(other.table.layers)
    names = _unwrapped(names, known)
    view = TableView(other.table)
    weighted = {other.table.layers[layer] for layer in view.blocks.layer[view.blocks.category == PARAMETERS].tolist()}
    parents = {name.rpartition(".")[0] for name in known if name}
    unmoved = (known - parents).intersection(names)  # leaves that both runs have under the same name

    own = set(names)

    def one(name: str) -> str:
        if name in known:
            return name
        path, has_jumped = "", False
        skipped: list[str] = []
        for part in name.split("."):
            if (longer := f"{path}.{part}" if path else part) in known and not (skipped and longer in unmoved):
                path, skipped, has_jumped = longer, [], has_jumped or bool(skipped)
            elif part.isdigit() and path in parents:
                return name  # one more block of a stack
            else:
                skipped.append(part)
        if has_jumped and path in own:
            return name  # a second copy of a layer that this run has too
        if not skipped or (path in weighted and path not in parents):
            return path
        return ".".join(filter(None, [path, *skipped]))

    return [one(name) for name in names]


def _unwrapped(names: list[str], known: set[str]) -> list[str]:
    """A wrapper is the run of parts without which the most names are known. Its parts may also be real names."""
    absent = known - set(names)  # a teacher beside the student is no wrapper
    paths: list[Parts] = [tuple(name.split(".")) for name in names]
    for _ in range(_MOST_WRAPPERS):
        votes = Counter(
            (path[:end], start)
            for path in paths
            if ".".join(path) not in known
            for end in range(1, len(path))
            for start in range(max(end - _LONGEST_WRAPPER, 0), end)
            if ".".join(path[:end]) not in known and not any(part.isdigit() for part in path[start:end])
            if ".".join(path[:start] + path[end:]) in absent
        )
        if not votes or max(votes.values()) < 2:
            break
        wrapper, start = max(votes, key=lambda each: (votes[each], each[1]))
        paths = [
            path[:start] + path[len(wrapper) :]
            if path[: len(wrapper)] == wrapper[: len(path)] and len(path) > start
            else path
            for path in paths
        ]
    return [".".join(path) for path in paths]

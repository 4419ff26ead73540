"""These functions work on the dotted names of layers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence


def parent_of(layer: str) -> str:
    return layer.rpartition(".")[0]


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def lineage(layer: str) -> Iterator[str]:
    """Yields the layer, and then each of its ancestors up to the top level."""
    while layer:
        yield layer
        layer = parent_of(layer)
    yield ""


def is_within(layer: str, outer: str) -> bool:
    return not outer or layer == outer or layer.startswith(f"{outer}.")


def common_parent(layers: Iterable[str]) -> str:
    """Returns the innermost layer that is or holds each of the layers."""
    paths = [layer.split(".") for layer in layers]
    shared = []
    for names in zip(*paths, strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def patterns(layers: Sequence[str], parameter_bytes: Sequence[int]) -> list[str]:
    """Returns each name with ``*`` for the numbers of repeated blocks, as in ``layers.*.mlp``."""
    repeated = _repeated_blocks(layers, parameter_bytes)
    pattern_of = {"": ""}
    for layer in filter(None, layers):  # parents come first
        parent, _, name = layer.rpartition(".")
        if layer in repeated:
            name = "*"
        pattern_of[layer] = joined(pattern_of.get(parent, parent), name)
    return [pattern_of[layer] for layer in layers]


def _repeated_blocks(layers: Sequence[str], parameter_bytes: Sequence[int]) -> set[str]:
    """Returns the numbered layers that have a numbered sibling with the same children.

    Without children, the two must have equal parameters.
    """
    children = defaultdict(list)
    for layer in filter(None, layers):
        parent, _, name = layer.rpartition(".")
        children[parent].append(name)
    builds = {}
    for layer, size in zip(layers, parameter_bytes, strict=True):
        parent, _, name = layer.rpartition(".")
        content = tuple(children[layer]) or size
        if name.isdigit() and content:
            builds[layer] = (parent, content)
    counts = Counter(builds.values())
    return {layer for layer, build in builds.items() if counts[build] > 1}


def with_stars(path: str) -> str:
    """Puts ``*`` for each number, so that the same attribute of repeated blocks gets one name."""
    parts = path.split(".")
    for index, part in enumerate(parts):
        if part.isdigit():
            parts[index] = "*"
    return ".".join(parts)

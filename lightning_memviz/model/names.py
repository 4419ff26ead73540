"""The dotted names of layers."""

import os
from collections.abc import Iterable, Iterator


def parent_of(layer: str) -> str:
    return layer.rpartition(".")[0]


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def lineage(layer: str) -> Iterator[str]:
    """The layer, and then each of its ancestors up to the top level."""
    while layer:
        yield layer
        layer = parent_of(layer)
    yield ""


def is_within(layer: str, outer: str) -> bool:
    return not outer or layer == outer or layer.startswith(f"{outer}.")


def common_parent(layers: Iterable[str]) -> str:
    """The innermost layer that is or holds each of them."""
    return ".".join(os.path.commonprefix([layer.split(".") for layer in layers]))

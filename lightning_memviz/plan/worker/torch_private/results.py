"""Makes results like those of an earlier call of a model, without calling it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

_PLAIN = (torch.Tensor, int, float, bool, str, type(None))


def outline_of(arguments: Any) -> str | None:
    """Returns all of the arguments but the tensors' values, or None if they hold other objects."""
    leaves, structure = tree_flatten(arguments)
    if not all(type(leaf) in _PLAIN for leaf in leaves):
        return None
    return f"{list(map(_outline_of_leaf, leaves))} {structure}"


def maker_of(result: Any) -> Callable[[], Any] | None:
    """Returns a function that makes the same structure with new tensors, or None if it holds other objects."""
    leaves, structure = tree_flatten(result)
    if not all(type(leaf) in _PLAIN for leaf in leaves):
        return None
    makers = list(map(_maker_of_leaf, leaves))
    return lambda: tree_unflatten([make() for make in makers], structure)


def _outline_of_leaf(leaf: Any) -> Any:
    if type(leaf) is torch.Tensor:
        return leaf.shape, leaf.dtype
    return leaf


def _maker_of_leaf(leaf: Any) -> Callable[[], Any]:
    if type(leaf) is torch.Tensor and leaf.is_cuda:
        return partial(torch.empty, leaf.shape, dtype=leaf.dtype, device=leaf.device)
    return lambda: leaf

"""Reads what lies behind a tensor."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_memviz.capture.torch_private import C
from lightning_memviz.guard import raise_if_from_a_signal


def without_overrides() -> AbstractContextManager[None]:
    """Keeps the ``__torch_function__`` of the user's subclasses and modes from running."""
    guard: AbstractContextManager[None] = C.DisableTorchFunction()
    return guard


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """Returns the dense tensors behind a sparse one or a wrapper subclass (DTensor and the like), or else None."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if C._dispatch_keys(tensor).has(C.DispatchKey.Python):
        names = ("_local_tensor", "elem", *getattr(tensor, "__dict__", ()))
        found = (_stored_attribute(tensor, name) for name in dict.fromkeys(names))
        return [inner for inner in found if issubclass(type(inner), Tensor)] or None
    return None


def _stored_attribute(tensor: Tensor, name: str) -> Any:
    try:
        return object.__getattribute__(tensor, name)
    except AttributeError:
        return None


def is_fake(tensor: Tensor) -> bool:
    """Tells whether a tensor has a shape but no memory."""
    return tensor.is_meta or type(tensor).__name__ == "FakeTensor"


def has_address(tensor: Tensor) -> bool:
    """Tells whether a tensor has memory at an address.

    A wrapper of ``torch.func`` has no address, and neither has a tangent that is all zero.
    """
    try:
        return bool(C._has_storage(tensor) and tensor.untyped_storage().data_ptr())
    except RuntimeError as error:
        raise_if_from_a_signal(error)
        return False


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def is_plain_leaf(tensor: Tensor) -> bool:
    """Tells whether a tensor is a leaf of autograd, and no view."""
    return tensor._base is None and tensor.is_leaf


def version_of(tensor: Tensor) -> int:
    """Returns a number that rises with each change in place."""
    return tensor._version

"""Notes what reads the gradients and the weights outside the model and torch's optimizers, as clipping does."""

import weakref
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_memviz.capture.torch_private.tensors import inner_tensors
from lightning_memviz.plan.training import OutsideReader
from lightning_memviz.plan.worker.observing.operations import Caller, results_of, tensors_of
from lightning_memviz.plan.worker.torch_private.dispatcher import Call, storage_id

Role = Literal["gradients", "weights"]
_READS_BACK = "_local_scalar_dense"


class Readers:
    """Attributes:
    partial_reads: The lines that have used a sum over this rank's gradients or weights, which no collective completed.
    """

    def __init__(self) -> None:
        self.partial_reads: list[str] = []
        self.is_scaled = False
        self._owners: dict[int, weakref.ref[Tensor]] = {}  # by the storage of a weight or of its gradient
        self._derived: dict[int, bool] = {}  # by storage, whether it is such a sum
        self._pending: dict[tuple[str, Role, bool], str] = {}
        self._found: dict[OutsideReader, str] = {}

    def follow(self, weights: Iterable[Tensor]) -> None:
        self._owners = {}
        for weight in weights:
            for tensor in filter(lambda each: each is not None, (weight, weight.grad)):
                self._owners[storage_of(tensor)] = weakref.ref(weight)

    def note(self, call: Call, result: Any, called_by: Caller) -> bool:
        """Tells whether the call works on gradients or weights, or on what was computed from them alone."""
        inputs, results = tensors_of(call), results_of(call, result)
        roles = {role for role in map(self._role_of, inputs) if role}
        if "weights" in roles and not _works_on_weights_alone(call, inputs):
            roles.remove("weights")
        on_the_device = [storage_id(each) for each in inputs if each.is_cuda]  # the host reuses ids out of our sight
        derived = [self._derived[key] for key in on_the_device if key in self._derived]
        for role in roles:
            self._pending.setdefault((called_by.function, role, self.is_scaled and role == "gradients"), called_by.line)

        is_used = call.operator.name == _READS_BACK or any(each.is_cpu or self._role_of(each) for each in results)
        if any(derived) and is_used:
            self.partial_reads.append(called_by.line)
        sums = sum(each.numel() for each in results) < max((each.numel() for each in inputs), default=0)
        for tensor in results:
            self._derived.pop(storage_id(tensor), None)
            if (roles or derived) and not self._role_of(tensor):
                self._derived[storage_id(tensor)] = any(derived) or sums
        return bool(roles or derived)

    def forget(self, tensors: list[Tensor]) -> None:
        """A collective has completed them, or they are new."""
        for tensor in tensors:
            self._derived.pop(storage_id(tensor), None)

    def end_period(self, when: Any) -> None:
        for (function, role, is_scaled), line in self._pending.items():
            self._found.setdefault(OutsideReader(function, role, when, is_scaled), line)
        self._pending, self._derived = {}, {}

    def take(self) -> dict[OutsideReader, str]:
        found, self._found = self._found, {}
        return found

    def is_a_gradient(self, tensor: Tensor) -> bool:
        return self._role_of(tensor) == "gradients"

    def _role_of(self, tensor: Tensor) -> Role | None:
        """A storage's id may have gone to another since it was listed."""
        key = storage_id(tensor)
        weight = self._owners[key]() if key in self._owners else None
        if weight is None:
            return None
        if storage_of(weight) == key:
            return "weights"
        if weight.grad is not None and storage_of(weight.grad) == key:
            return "gradients"
        return None


def storage_of(tensor: Any) -> int:
    """A sharded tensor is known by its shard, and a sparse one by its values."""
    return storage_id((inner_tensors(tensor) or [tensor])[-1])


def _works_on_weights_alone(call: Call, inputs: list[Tensor]) -> bool:
    """A moving average and a norm do. The model's own operators and autocast's casts do not."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
        return False
    name = call.operator.name
    if name == "copy_":
        return inputs[0].dtype == inputs[-1].dtype
    is_elementwise = call.operator.is_pointwise and len({each.shape for each in inputs if each.dim()}) == 1
    return is_elementwise or name.startswith("_foreach") or name in ("linalg_vector_norm", "sum", "mean")

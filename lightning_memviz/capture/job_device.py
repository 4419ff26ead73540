"""Tells which device a loop computes on, where no framework says so."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_memviz.capture import counters
from lightning_memviz.capture.layouts import dense_tensors
from lightning_memviz.capture.torch_private.modules import own_buffers, own_parameters
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.model.labels import HOST


class JobDevice:
    """This finds the device that a job computes on.

    The weights alone do not tell: FSDP's offload keeps them on the host, while the job computes on a GPU.
    """

    def __init__(self) -> None:
        self.device = torch.device(HOST)
        self._gpu_allocations = _gpu_allocations()

    def look_at_model(self, model: nn.Module) -> None:
        for module in nn.Module.modules(model):  # a wrapper's own `modules` may do anything
            if self._look_at([*own_parameters(module).values(), *own_buffers(module).values()]):
                return

    def look_at_call(self, arguments: Any) -> None:
        """Looks for the device among a call's arguments.

        A job whose weights and inputs are all on the host is still a GPU's, if it keeps allocating there.
        """
        if self.device.type != HOST or not torch.cuda.is_initialized():
            return
        with without_overrides():
            if self._look_at(dense_tensors(arguments)):
                return
        if _gpu_allocations() > self._gpu_allocations:
            self.device = _current_gpu()

    def _look_at(self, tensors: Iterable[torch.Tensor | None]) -> bool:
        for tensor in tensors:
            if tensor is not None and tensor.device.type not in (HOST, "meta"):
                self.device = tensor.device
                return True
        return False


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _gpu_allocations() -> int:
    if not torch.cuda.is_initialized():
        return 0
    return counters.event_counts(_current_gpu()).allocations

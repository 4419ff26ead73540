"""Adds the buffers of tensor parallelism's collectives. A tensor scan reads DTensors by itself."""

from typing import Any

from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.strategies.fsdp2 import FSDP2
from lightning_memviz.capture.torch_private.distributed import COLLECTIVES, is_dtensor
from lightning_memviz.capture.torch_private.modules import own_parameters
from lightning_memviz.model.events import Collective


class TensorParallel(Strategy):
    lightning_name = "ModelParallelStrategy"
    title = "tensor parallel"

    @property
    @override
    def applies(self) -> bool:
        distributed: list[Any] = []
        for _, module in self.layers.modules:
            distributed += filter(is_dtensor, own_parameters(module).values())
        if not distributed:
            return False
        # One dimension of the mesh may be FSDP2's. A second is either hybrid sharding or ours.
        sharded = {id(shard.parameter) for shard in FSDP2(self.layers).shards()}
        return any(id(parameter) not in sharded or parameter.device_mesh.ndim > 1 for parameter in distributed)

    @override
    def before_batch(self, calls: CallTracer) -> None:
        calls.follow_as_span(COLLECTIVES, lambda call, time: Collective(time, time))

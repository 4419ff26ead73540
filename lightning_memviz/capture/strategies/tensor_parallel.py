"""Tensor parallelism. The census reads DTensors by itself; this adds the buffers of the collectives."""

from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.strategies.fsdp2 import FSDP2
from lightning_memviz.events import Kind


class TensorParallel(Strategy):
    @property
    @override
    def applies(self) -> bool:
        distributed = [
            parameter
            for _, module in self.layers.modules
            for parameter in torch_private.own_parameters(module).values()
            if torch_private.is_dtensor(parameter)
        ]
        if not distributed:
            return False
        # One dimension of the mesh may be FSDP2's. A second is either hybrid sharding or ours.
        sharded = {id(shard.parameter) for shard in FSDP2(self.layers).shards()}
        return any(id(parameter) not in sharded or parameter.device_mesh.ndim > 1 for parameter in distributed)

    @override
    def watch_calls(self, calls: CallTracer) -> None:
        calls.watch_as_span(torch_private.COLLECTIVES, Kind.COLLECTIVE, lambda call: None)

"""``fully_shard``: each parameter is a DTensor, padded so that all ranks hold the same size."""

from collections.abc import Iterator

from torch import Tensor, nn
from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.census import Census, Part, tensors_in
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.strategies.fsdp import FSDP
from lightning_memviz.events import Kind
from lightning_memviz.records import COMMUNICATION


class FSDP2(FSDP[torch_private.ShardedUnit]):
    keeps_buffers = True

    @override
    def claim_communication(self, census: Census) -> None:
        super().claim_communication(census)
        for _, module in self.layers.modules:
            for tensor in self.buffers_of(module):
                census.claim(tensor, "", COMMUNICATION, "", whole=True)

    @override
    def buffers_of(self, module: nn.Module) -> Iterator[Tensor]:
        return tensors_in(torch_private.fsdp2_buffers(module) if torch_private.is_fsdp2(module) else ())

    @override
    def shards(self) -> Iterator[Shard]:
        for unit_name, unit in self._units():
            for module, name, parameter in unit.parameters:
                part = Part(self.layers.name_of.get(id(module), unit_name), name, 0, parameter.numel())
                gradients = [] if parameter.grad is None else [parameter.grad]
                yield Shard(parameter, parameter, gradients, [part], unit_name, flat=False)

    @override
    def watch_calls(self, calls: CallTracer) -> None:
        names = {id(unit.group): name for name, unit in self._units()}
        calls.watch_as_span(
            torch_private.FSDP2_SHARDING, Kind.SHARDING, lambda call: names.get(id(call.f_locals["self"]))
        )

    @override
    def _units(self) -> Iterator[tuple[str, torch_private.ShardedUnit]]:
        for name, module in self.layers.modules:
            if torch_private.is_fsdp2(module):
                yield from ((name, unit) for unit in torch_private.fsdp2_units(module))

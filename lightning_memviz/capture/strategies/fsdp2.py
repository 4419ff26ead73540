"""``fully_shard`` makes each parameter a DTensor, padded so that all ranks hold the same size."""

from collections.abc import Iterator
from types import FrameType

from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.scan.result import Part, ScanResult, tensors_in
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.strategies.fsdp import FSDP
from lightning_memviz.capture.torch_private.fsdp import (
    FSDP2_SHARDING,
    ShardedUnit,
    fsdp2_buffers,
    fsdp2_units,
    is_fsdp2,
)
from lightning_memviz.model.events import Sharding
from lightning_memviz.model.labels import COMMUNICATION


class FSDP2(FSDP[ShardedUnit]):
    lightning_name = "ModelParallelStrategy"
    title = "FSDP2"

    @override
    def claim_communication(self, result: ScanResult) -> None:
        super().claim_communication(result)
        for _, module in self.layers.modules:
            if not is_fsdp2(module):
                continue
            for tensor in tensors_in(fsdp2_buffers(module)):
                result.claim(tensor, "", COMMUNICATION, "", whole=True)

    @override
    def shards(self) -> Iterator[Shard]:
        for unit_name, unit in self._units():
            for module, name, parameter in unit.parameters:
                part = Part(self.layers.name_of.get(id(module), unit_name), name, 0, parameter.numel())
                gradients = []
                if parameter.grad is not None:
                    gradients.append(parameter.grad)
                yield Shard(parameter, parameter, gradients, [part], unit_name, flat=False)

    @override
    def before_batch(self, calls: CallTracer) -> None:
        names = {id(unit.group): name for name, unit in self._units()}

        def span_for(call: FrameType, time: int) -> Sharding:
            return Sharding(time, time, names.get(id(call.f_locals["self"])))

        calls.follow_as_span(FSDP2_SHARDING, span_for)

    @override
    def _units(self) -> Iterator[tuple[str, ShardedUnit]]:
        for name, module in self.layers.modules:
            if is_fsdp2(module):
                for unit in fsdp2_units(module):
                    yield name, unit

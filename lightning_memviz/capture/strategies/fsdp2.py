"""``fully_shard``: each parameter is a DTensor, padded so that all ranks hold the same size."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from torch import Tensor, nn
from typing_extensions import override

from lightning_memviz.capture import torch_private
from lightning_memviz.capture.census import Census, Part, tensors_in
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.strategies.fsdp import FSDP
from lightning_memviz.events import Kind
from lightning_memviz.records import COMMUNICATION

_LABEL = re.compile(r"FSDP::(\w+)(?: \((.*)\)| for (.*))?(?: \[pg=\d+\])?", re.DOTALL)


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
    def read_label(self, label: str) -> tuple[Kind, str | None] | None:
        match = _LABEL.fullmatch(label)
        if not match:
            return None
        if match[1].startswith(("cast_forward", "inputs_to")):
            return Kind.COMPUTE, None
        return Kind.SHARDING, self._layer_by_label.get(match[2] or match[3] or "")

    @cached_property
    def _layer_by_label(self) -> dict[str, str]:
        """FSDP names a unit from its root, and a model may have many roots. An ambiguous label names nothing."""
        pairs = {(unit.label, name) for name, unit in self._units()}
        uses = Counter(label for label, _ in pairs)
        return {label: name for label, name in pairs if uses[label] == 1}

    @override
    def _units(self) -> Iterator[tuple[str, torch_private.ShardedUnit]]:
        for name, module in self.layers.modules:
            if torch_private.is_fsdp2(module):
                yield from ((name, unit) for unit in torch_private.fsdp2_units(module))

"""DeepSpeed. ZeRO 1 shards the master weights and the optimizer's state, ZeRO 2 the gradients too, and ZeRO 3 all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import FrameType

import numpy as np
from torch import Tensor
from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.scan.result import Part, ScanResult, tensors_in
from lightning_memviz.capture.strategies.base import Shard, Strategy
from lightning_memviz.capture.torch_private.deepspeed import (
    GATHERING,
    REDUCING,
    Zero,
    full_numel,
    gathered_module,
    is_engine,
    local_numel,
    partition_of,
)
from lightning_memviz.capture.torch_private.modules import own_parameters
from lightning_memviz.model.capture import Setup
from lightning_memviz.model.events import Sharding
from lightning_memviz.model.labels import BUCKETS, COMMUNICATION, GRADIENTS, IN_BACKWARD, OPTIMIZER, PARAMETERS
from lightning_memviz.replay.draft import NO_UNIT, Draft
from lightning_memviz.replay.phases import Activity


class DeepSpeed(Strategy):
    lightning_name = "DeepSpeedStrategy"

    @cached_property
    def _optimizers(self) -> list[Zero]:
        """An engine is not deleted in mid-batch: its hooks keep it alive."""
        wrappers = (module for _, module in self.layers.modules if id(module) in self.layers.wrappers)
        return [Zero(module) for module in wrappers if is_engine(module)]

    @cached_property
    def _parameters(self) -> dict[int, tuple[Tensor, Part]]:
        """By id, each with the part of it that this rank updates."""
        found: dict[int, tuple[Tensor, Part]] = {}
        for layer, module in self.layers.modules:
            for name, each in own_parameters(module).items():
                if each is not None:
                    found.setdefault(id(each), (each, Part(layer, name, local_numel(each), full_numel(each))))
        return found

    @property
    @override
    def applies(self) -> bool:
        return bool(self._optimizers)

    @override
    def describe(self, setup: Setup) -> None:
        setup.bucket_elements = max(zero.bucket_numel for zero in self._optimizers)
        setup.trained_elements = sum(part.full_numel for each, part in self._parameters.values() if each.requires_grad)

    @override
    def claim_communication(self, result: ScanResult) -> None:
        for bucket in tensors_in([zero.buckets() for zero in self._optimizers]):
            result.claim(bucket, "", COMMUNICATION, BUCKETS, whole=True)
        sizes = self._bucket_sizes()
        for parameter, part in self._parameters.values():
            if (partition := partition_of(parameter)) is not None:
                # With only one rank, a gathered parameter is a view of its shard.
                if parameter.untyped_storage().data_ptr() != partition.untyped_storage().data_ptr():
                    result.claim(parameter, part.layer, COMMUNICATION, "", padding_of="")
            elif parameter.grad is not None and parameter.grad.untyped_storage().nbytes() in sizes:
                result.claim(parameter.grad, "", COMMUNICATION, BUCKETS, whole=True)

    @override
    def claim_parameters(self, result: ScanResult) -> None:
        partitions = ((parameter, partition_of(parameter)) for parameter, _ in self._parameters.values())
        self._claim_partitions(result, ((each, part) for each, part in partitions if part is not None), PARAMETERS)
        for parameter, part in self._parameters.values():
            result.claim(parameter, part.layer, PARAMETERS, part.name, padding_of="")
        for master in self._masters():
            result.claim_flat(master.parameter, master.parts, OPTIMIZER, ".master", "")

    @override
    def claim_gradients(self, result: ScanResult) -> None:
        for zero in self._optimizers:
            if zero.shards_gradients:
                self._claim_partitions(result, zero.gradient_partitions(), GRADIENTS)

    @override
    def shards(self) -> Iterator[Shard]:
        yield from self._masters()

    @override
    def before_batch(self, calls: CallTracer) -> None:
        def span_for(call: FrameType, time: int) -> Sharding:
            return Sharding(time, time, self.layers.name_of.get(id(gathered_module(call))))

        calls.follow_as_span(GATHERING, span_for)
        calls.follow_as_span(REDUCING, lambda call, time: Sharding(time, time, ""))

    @override
    def repair(self, draft: Draft) -> None:
        """ZeRO 1 and 2 keep their buckets only for one backward. gloo may hide that they were freed."""
        blocks, running = draft.blocks, draft.running
        may_be_bucket = draft.unnamed() & (running.activity[blocks.allocated_at] == Activity.SHARDING)
        is_lost = (draft.left_behind() | blocks.overwritten) & (not draft.is_exact)
        after_backward = np.flatnonzero(running.phase != IN_BACKWARD)  # the entry for the time after the batch is one
        for block in np.flatnonzero(may_be_bucket & np.isin(blocks.requested, self._bucket_sizes())).tolist():
            draft.name(block, COMMUNICATION, BUCKETS)
            if is_lost[block]:
                end = after_backward[np.searchsorted(after_backward, blocks.allocated_at[block], side="right")]
                blocks.freed_at[block] = min(blocks.freed_at[block], end)
        super().repair(draft)

    @override
    def classify(self, draft: Draft) -> None:
        """A result of backward that DeepSpeed frees is a whole gradient. Only ZeRO 1 keeps those for long."""
        blocks = draft.blocks
        made_in, freed_in = draft.running.select(blocks.allocated_at), draft.running.select(blocks.freed_at)
        is_gradient = (made_in.phase == IN_BACKWARD) & (made_in.activity == Activity.COMPUTING) & (freed_in.unit == 0)
        is_sharded = any(zero.shards_gradients for zero in self._optimizers)
        blocks.category[is_gradient & ~blocks.overwritten] = COMMUNICATION if is_sharded else GRADIENTS
        blocks.layer = np.where(made_in.unit == NO_UNIT, blocks.layer, made_in.unit)

    def _bucket_sizes(self) -> list[int]:
        return [zero.bucket_numel * dtype.itemsize for zero in self._optimizers for dtype in zero.bucket_dtypes()]

    def _masters(self) -> Iterator[Shard]:
        for group in (group for zero in self._optimizers for group in zero.groups()):
            gradients = [] if group.master.grad is None else [group.master.grad]
            yield Shard(group.master, group.master, gradients, self._parts_of(group.parameters), "", flat=True)

    def _claim_partitions(self, result: ScanResult, partitions: Iterable[tuple[Tensor, Tensor]], category: int) -> None:
        """Each is a parameter with a tensor for this rank's part of it. Many lie in one storage."""
        by_storage = defaultdict(list)
        for parameter, partition in partitions:
            by_storage[partition.untyped_storage().data_ptr()].append((parameter, partition))
        for group in by_storage.values():
            parameters, (partition, *_) = zip(*group, strict=True)
            result.claim_flat(partition, self._parts_of(parameters), category, "", "")

    def _parts_of(self, parameters: Iterable[Tensor]) -> list[Part]:
        return [
            self._parameters[id(each)][1] if id(each) in self._parameters else Part("", "", local_numel(each), 0)
            for each in parameters
        ]

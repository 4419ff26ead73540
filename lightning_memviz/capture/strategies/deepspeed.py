"""DeepSpeed's ZeRO 1 shards the master weights and the optimizer's state, ZeRO 2 the gradients too, and ZeRO 3 all."""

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
    title = "DeepSpeed"

    @cached_property
    def _optimizers(self) -> list[Zero]:
        """Returns each engine's optimizer. An engine is not deleted in mid-batch: its hooks keep it alive."""
        wrappers = (module for _, module in self.layers.modules if id(module) in self.layers.wrappers)
        return [Zero(module) for module in wrappers if is_engine(module)]

    @cached_property
    def _parameters(self) -> dict[int, tuple[Tensor, Part]]:
        """Returns the parameters by id, each with the part of it that this rank updates."""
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
        stage = max(zero.stage for zero in self._optimizers)
        if stage:
            self.title = f"DeepSpeed ZeRO-{stage}"
            setup.is_sharded = True
        setup.bucket_elements = max(zero.bucket_numel for zero in self._optimizers)
        setup.trained_elements = sum(part.full_numel for each, part in self._parameters.values() if each.requires_grad)

    @override
    def claim_communication(self, result: ScanResult) -> None:
        for bucket in tensors_in([zero.buckets() for zero in self._optimizers]):
            result.claim(bucket, "", COMMUNICATION, BUCKETS, whole=True)
        sizes = self._bucket_sizes()
        for parameter, part in self._parameters.values():
            partition = partition_of(parameter)
            if partition is not None:
                # With only one rank, a gathered parameter is a view of its shard.
                if parameter.untyped_storage().data_ptr() != partition.untyped_storage().data_ptr():
                    result.claim(parameter, part.layer, COMMUNICATION, "", padding_of="")
            elif parameter.grad is not None and parameter.grad.untyped_storage().nbytes() in sizes:
                result.claim(parameter.grad, "", COMMUNICATION, BUCKETS, whole=True)

    @override
    def claim_parameters(self, result: ScanResult) -> None:
        self._claim_partitions(result, self._parameter_partitions(), PARAMETERS)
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
        """Names the buckets, and ends those whose free was lost.

        ZeRO 1 and 2 keep their buckets only for one backward. gloo may hide that they were freed.
        """
        blocks = draft.blocks
        running = draft.running
        may_be_bucket = draft.unnamed() & (running.activity[blocks.allocated_at] == Activity.SHARDING)
        may_be_lost = draft.left_behind() | blocks.overwritten
        after_backward = np.flatnonzero(running.phase != IN_BACKWARD)  # the entry for the time after the batch is one
        for block in np.flatnonzero(may_be_bucket & np.isin(blocks.requested, self._bucket_sizes())).tolist():
            draft.name(block, COMMUNICATION, BUCKETS)
            if may_be_lost[block] and not draft.is_exact:
                end = after_backward[np.searchsorted(after_backward, blocks.allocated_at[block], side="right")]
                blocks.freed_at[block] = min(blocks.freed_at[block], end)
        super().repair(draft)

    @override
    def classify(self, draft: Draft) -> None:
        """A result of backward that DeepSpeed frees is a whole gradient. Only ZeRO 1 keeps those for long."""
        blocks = draft.blocks
        made_in = draft.running.select(blocks.allocated_at)
        freed_in = draft.running.select(blocks.freed_at)
        is_gradient = (made_in.phase == IN_BACKWARD) & (made_in.activity == Activity.COMPUTING) & (freed_in.unit == 0)
        category = GRADIENTS
        if any(zero.shards_gradients for zero in self._optimizers):
            category = COMMUNICATION
        blocks.category[is_gradient & ~blocks.overwritten] = category
        blocks.layer = np.where(made_in.unit == NO_UNIT, blocks.layer, made_in.unit)

    def _bucket_sizes(self) -> list[int]:
        sizes = []
        for zero in self._optimizers:
            sizes += [zero.bucket_numel * dtype.itemsize for dtype in zero.bucket_dtypes()]
        return sizes

    def _masters(self) -> Iterator[Shard]:
        for zero in self._optimizers:
            for group in zero.groups():
                gradients = []
                if group.master.grad is not None:
                    gradients.append(group.master.grad)
                yield Shard(group.master, group.master, gradients, self._parts_of(group.parameters), "", flat=True)

    def _parameter_partitions(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, _ in self._parameters.values():
            partition = partition_of(parameter)
            if partition is not None:
                yield parameter, partition

    def _claim_partitions(self, result: ScanResult, partitions: Iterable[tuple[Tensor, Tensor]], category: int) -> None:
        """Names partitions. Each is a parameter with a tensor for this rank's part of it. Many lie in one storage."""
        by_storage = defaultdict(list)
        for parameter, partition in partitions:
            by_storage[partition.untyped_storage().data_ptr()].append((parameter, partition))
        for group in by_storage.values():
            parameters = [parameter for parameter, _ in group]
            _, first_partition = group[0]
            result.claim_flat(first_partition, self._parts_of(parameters), category, "", "")

    def _parts_of(self, parameters: Iterable[Tensor]) -> list[Part]:
        parts = []
        for parameter in parameters:
            if id(parameter) in self._parameters:
                _, part = self._parameters[id(parameter)]
            else:  # it is not the model's
                part = Part("", "", local_numel(parameter), 0)
            parts.append(part)
        return parts

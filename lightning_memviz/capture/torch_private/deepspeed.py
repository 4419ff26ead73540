"""Reads DeepSpeed's engine and its ZeRO optimizers. It reads only stored attributes, and so starts no collective."""

from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_memviz.capture.torch_private import Functions

REDUCING = Functions(
    ("deepspeed.runtime.engine", "deepspeed.runtime.zero.stage_1_and_2", "deepspeed.runtime.zero.stage3"),
    (
        "setup_buckets",
        "process_gradients",
        "reduce_ready_partitions_and_remove_grads",
        "allreduce_gradients",
        "independent_gradient_partition_epilogue",
    ),
)
GATHERING = Functions(
    ("deepspeed.runtime.zero.parameter_offload",),
    (
        "pre_sub_module_forward_function",
        "pre_sub_module_backward_function",
        "post_sub_module_forward_function",
        "post_sub_module_backward_function",
    ),
)
# Each kind of optimizer has its own names for its groups of parameters, and for their flat master weights.
_GROUPS = (
    ("bit16_groups", "single_partition_of_fp32_groups"),  # ZeRO 1 and 2
    ("fp16_groups", "fp32_partitioned_groups_flat"),  # ZeRO 3
    ("bf16_groups", "fp32_groups_flat_partition"),  # ZeRO 1 in bf16, with gradients in float32
    ("fp16_groups", "fp32_groups_flat"),  # no ZeRO
)


class Group(NamedTuple):
    parameters: list[Tensor]
    master: Tensor


def is_engine(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def gathered_module(call: FrameType) -> Any:
    """Returns the module that a call of ``GATHERING`` works for."""
    return call.f_locals["sub_module"]


def partition_of(parameter: Tensor) -> Tensor | None:
    """Returns this rank's part under ZeRO 3, with its padding. The parameter itself is empty unless it is gathered."""
    found: Tensor | None = vars(parameter).get("ds_tensor")
    return found


def full_numel(parameter: Tensor) -> int:
    return int(vars(parameter).get("ds_numel", parameter.numel()))


def local_numel(parameter: Tensor) -> int:
    """Returns how many of a parameter's elements this rank updates."""
    state = vars(parameter)
    partition = partition_of(parameter)
    if partition is not None:
        per_rank = vars(partition)["ds_numel"]
        rank = torch.distributed.get_rank(state["ds_process_group"])
        after_earlier_ranks = max(state["ds_numel"] - rank * per_rank, 0)
        return int(min(after_earlier_ranks, per_rank))
    if "_hp_mapping" not in state:
        return parameter.numel()
    if not state["_hp_mapping"]:  # all of it is on other ranks
        return 0
    return int(state["_hp_mapping"].hp_fragment_address.numel)


class Zero:
    """This reads the optimizer of an engine. An engine has none outside training."""

    def __init__(self, engine: nn.Module) -> None:
        self._state: dict[str, Any] = getattr(vars(engine).get("optimizer"), "__dict__", {})
        self.stage = int(getattr(vars(engine).get("_config"), "zero_optimization_stage", 0))

    @property
    def shards_gradients(self) -> bool:
        return bool(self._state.get("partition_gradients")) or "fp32_partitioned_groups_flat" in self._state

    @property
    def bucket_numel(self) -> int:
        return int(self._state.get("reduce_bucket_size", 0))

    def groups(self) -> Iterator[Group]:
        for parameters, masters in _GROUPS:
            yield from map(Group, self._state.get(parameters, ()), self._state.get(masters, ()))

    def bucket_dtypes(self) -> list[torch.dtype]:
        return list(self._state.get("ipg_buckets", ()))

    def buckets(self) -> list[Any]:
        """Returns a tensor, a list of tensors, or None for each bucket."""
        return [bucket.buffer for bucket in self._state.get("ipg_buckets", {}).values()]

    def gradient_partitions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each parameter with what this rank keeps of its reduced gradient."""
        yield from self._gradients_of_stage_3()
        yield from self._gradients_of_earlier_stages()

    def _gradients_of_stage_3(self) -> Iterator[tuple[Tensor, Tensor]]:
        by_id = self._state.get("_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition")
        if not by_id:
            return
        for group in self.groups():
            for parameter in group.parameters:
                gradient = by_id.get(vars(parameter)["ds_id"])
                if gradient is not None:
                    yield parameter, gradient

    def _gradients_of_earlier_stages(self) -> Iterator[tuple[Tensor, Tensor]]:
        accumulated = self._state.get("all_grad_tensors", {})
        for index, parameters in enumerate(self._state.get("params_in_partition", ())):
            gradients = self._state["averaged_gradients"].get(index) or accumulated.get(index)
            if gradients:
                without_padding = (each for each in gradients if not _is_padding(each))
                yield from zip(parameters, without_padding, strict=False)


def _is_padding(gradient: Tensor) -> bool:
    return bool(vars(gradient).get("_zero_padding"))

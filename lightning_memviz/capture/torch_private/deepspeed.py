"""DeepSpeed's engine and its ZeRO optimizers. Only stored attributes are read, so nothing here starts a collective."""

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
    tuple(f"{when}_sub_module_{way}_function" for when in ("pre", "post") for way in ("forward", "backward")),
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
    """The module that a call of ``GATHERING`` works for."""
    return call.f_locals["sub_module"]


def partition_of(parameter: Tensor) -> Tensor | None:
    """Under ZeRO 3, this rank's part with its padding. The parameter itself is empty unless it is gathered."""
    found: Tensor | None = vars(parameter).get("ds_tensor")
    return found


def full_numel(parameter: Tensor) -> int:
    return int(vars(parameter).get("ds_numel", parameter.numel()))


def local_numel(parameter: Tensor) -> int:
    """How many of its elements this rank updates."""
    state = vars(parameter)
    if (partition := partition_of(parameter)) is not None:
        each, rank = vars(partition)["ds_numel"], torch.distributed.get_rank(state["ds_process_group"])
        return int(min(max(state["ds_numel"] - rank * each, 0), each))
    if "_hp_mapping" in state:
        return int(state["_hp_mapping"].hp_fragment_address.numel) if state["_hp_mapping"] else 0
    return parameter.numel()


class Zero:
    """The optimizer of an engine. It has none outside training."""

    def __init__(self, engine: nn.Module) -> None:
        self._state: dict[str, Any] = getattr(vars(engine).get("optimizer"), "__dict__", {})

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
        """Tensors, lists of them, or None."""
        return [bucket.buffer for bucket in self._state.get("ipg_buckets", {}).values()]

    def gradient_partitions(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter with what this rank keeps of its reduced gradient."""
        by_id = self._state.get("_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition", {})
        for parameter in (each for group in self.groups() for each in group.parameters) if by_id else ():
            if (gradient := by_id.get(vars(parameter)["ds_id"])) is not None:
                yield parameter, gradient
        accumulated = self._state.get("all_grad_tensors", {})
        for index, parameters in enumerate(self._state.get("params_in_partition", ())):
            gradients = self._state["averaged_gradients"].get(index) or accumulated.get(index)
            yield from zip(parameters, (each for each in gradients or () if not _is_padding(each)), strict=False)


def _is_padding(gradient: Tensor) -> bool:
    return bool(vars(gradient).get("_zero_padding"))

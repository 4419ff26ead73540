"""Reads the units of both FSDPs."""

from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, dtype, nn

from lightning_memviz.capture.torch_private import Functions

_Shaped = tuple[tuple[int, ...], dtype]


class FlatPart(NamedTuple):
    module: nn.Module
    name: str
    local_numel: int
    full_numel: int


class FlatUnit(NamedTuple):
    """A flat unit is one unit of FSDP1, as this rank holds it."""

    parameter: Tensor
    shard: Tensor
    gradients: list[Tensor]
    gathered: list[Tensor]
    unreduced: list[Tensor]
    parts: list[FlatPart]
    originals: list[Tensor]  # with use_orig_params, the parameter of each part

    def whole_shapes(self) -> list[_Shaped]:
        return [(tuple(each.shape), each.dtype) for each in self.gathered if each.numel() > self.shard.numel()]


def fsdp1_unit(module: nn.Module) -> FlatUnit | None:
    handle = module.__dict__.get("_handle")
    if handle is None:
        return None
    flat = handle.flat_param
    parts = [
        FlatPart(info.module, info.param_name, shard.numel_in_shard or 0, numel)
        for info, shard, numel in zip(flat._param_infos, flat._shard_param_infos, flat._numels, strict=True)
    ]
    shard = getattr(flat, "_local_shard", flat)
    gradients = _present(flat, "grad", "_saved_grad_shard", "_cpu_grad")
    reduced = [gradient for gradient in gradients if gradient.numel() == shard.numel()]
    unreduced = [gradient for gradient in gradients if gradient.numel() != shard.numel()]
    gathered = _present(flat, "_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
    return FlatUnit(flat, shard, reduced, gathered, unreduced, parts, list(flat._params or ()))


def fsdp1_is_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


FSDP1_SHARDING = Functions(
    ("torch.distributed.fsdp._runtime_utils",),
    ("_pre_forward", "_post_forward", "_pre_backward_hook", "_post_backward_hook", "_unshard", "_reshard"),
)


def fsdp1_served_module(call: FrameType) -> nn.Module | None:
    """Returns the module whose unit a call of ``FSDP1_SHARDING`` works for."""
    return getattr(call.f_locals.get("handle"), "_fully_sharded_module", None)


class ShardedUnit(NamedTuple):
    """A sharded unit is one unit of FSDP2, as this rank holds it."""

    group: Any
    parameters: list[tuple[nn.Module, str, Tensor]]
    gathered: list[Tensor]
    unreduced: list[Tensor]

    def whole_shapes(self) -> list[_Shaped]:
        """Returns the shapes of the gathered weights. A weight that is padded is gathered into a flat tensor."""
        found = []
        for parameter in self.group.fsdp_params:
            for output in parameter.all_gather_outputs:
                shape = parameter._orig_size
                if shape.numel() != output.numel():
                    shape = output.shape
                found.append((tuple(shape), output.dtype))
        return found


_FSDP2_GROUPS = tuple(
    f"torch.distributed.{home}._fsdp_param_group" for home in ("fsdp._fully_shard", "_composable.fsdp")
)
# Methods of a unit's `group`:
FSDP2_SHARDING = Functions(
    _FSDP2_GROUPS,
    ("pre_forward", "post_forward", "pre_backward", "post_backward", "unshard", "wait_for_unshard", "reshard"),
)


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_units(module: nn.Module) -> Iterator[ShardedUnit]:
    state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # older torch has at most one
        groups = [state._fsdp_param_group]
    for group in filter(None, groups):
        parameters = []
        gathered = []
        unreduced = []
        for each in group.fsdp_params:
            parameters.append((each._module_info.module, each._module_info.param_name, each.sharded_param))
            unsharded = getattr(each, "_unsharded_param", None)
            gathered += each.all_gather_outputs
            gathered += _present(each, "_sharded_post_forward_param_data")
            unreduced += [*_present(each, "unsharded_accumulated_grad"), *_present(unsharded, "grad")]
        yield ShardedUnit(group, parameters, gathered, unreduced)


def fsdp2_buffers(module: nn.Module) -> list[Any]:
    """Returns nested tuples with the collectives' buffers that are still held. All units under one root share them."""
    context = type(module)._get_fsdp_state(module)._comm_ctx  # type: ignore[attr-defined]
    return _present(context, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")


def _present(owner: Any, *names: str) -> list[Any]:
    values = [getattr(owner, name, None) for name in names]
    return [value for value in values if value is not None]

"""torch.distributed for rank 0 of a job whose other ranks do not exist. Each is taken to send what rank 0 does.

On the device it is torch's own NCCL group, over the stand-in's NCCL. Any other backend is torch's fake one.
"""

import copy
import inspect
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_memviz import patching
from lightning_memviz.capture.torch_private import C
from lightning_memviz.inert import do_nothing
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan import ranks
from lightning_memviz.plan.worker.torch_private.dispatcher import Call

dist: Any = torch.distributed
_C10D, _DDP = "torch.distributed.distributed_c10d", "torch.nn.parallel.distributed"
_ALONE, _FILL_IN = "start a process group with no other rank", "stand in for the other ranks"
_SUMMED_ELEMENTS = 4096  # larger tensors are gradients, whose values are not followed

GROUP_STARTS = [
    Target(module, "init_process_group", _ALONE)
    for module in (_C10D, "torch.distributed", "torch.distributed.device_mesh")
]
NEW_GROUP = Target(_C10D, "_new_process_group_helper", _ALONE)
PICKLING = Target(_C10D, "_object_to_tensor", _FILL_IN)
UNPICKLING = Target(_C10D, "_tensor_to_object", _FILL_IN)
GROUPS_BARRIER = Target("torch.distributed", "ProcessGroup.monitored_barrier", _FILL_IN)
DDP_CHECK = Target(_DDP, "_verify_param_shape_across_processes", _FILL_IN)
DDP_FORWARD = Target(_DDP, "DistributedDataParallel._pre_forward", _FILL_IN)


def connect_to_nobody(on_start: Callable[[int], None]) -> None:
    """Whatever backend and address the script asks for, no group opens a connection. ``on_start`` gets the size."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 - it registers the backend

    for target in GROUP_STARTS:
        _wrap_by_name(target, partial(_start_alone, on_start))
    patching.wrap(NEW_GROUP, _make_lone_group)
    for target, replacement in _REPLACEMENTS.items():
        _wrap_by_name(target, replacement)
    patching.wrap(GROUPS_BARRIER, do_nothing)
    patching.wrap(DDP_CHECK, do_nothing)
    patching.before(DDP_FORWARD, _give_ddp_a_hook)
    _receive_own_objects()


def communicator_of(call: Call) -> tuple[str, int | None] | None:
    """Returns the group's name, and the peer if the two get a communicator of their own. None if NCCL needs none."""
    position = next(at for at, argument in enumerate(call.args) if isinstance(argument, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(call.args[position])
    if group.size() == 1 or not _has_nccl(group):
        return None
    is_batched = group in dist.distributed_c10d._world.pg_coalesce_state
    if call.operator.name in ("send", "recv_") and not is_batched:
        return group.group_name, call.args[position + 1]
    return group.group_name, None


def _has_nccl(group: Any) -> bool:
    return "nccl" in dist.get_backend_config(group)


def _wrap_by_name(target: Target, replacement: Function) -> None:
    """The replacement gets torch's function, and all arguments by name."""

    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(function).bind(*args, **kwargs)
        given.apply_defaults()
        return replacement(function, **given.arguments)

    patching.wrap(target, call)


# ---- Groups


def _start_alone(on_start: Callable[[int], None], start: Function, world_size: int | None, **given: Any) -> None:
    if multiprocessing.parent_process() and _is_another_rank(given["rank"]):  # the script starts all ranks by itself
        os._exit(0)
    if not world_size or world_size < 0:
        world_size = int(os.environ["WORLD_SIZE"])
    on_start(world_size)
    backend = given["backend"]
    if not backend and given["device_id"] is not None:
        backend = "nccl"
    start(backend, store=C._distributed_c10d.HashStore(), rank=0, world_size=world_size)


def _is_another_rank(rank: int | None) -> bool:
    if rank is None or rank < 0:
        return ranks.is_another_rank()
    return rank > 0


def _make_lone_group(make: Function, /, *args: Any, **kwargs: Any) -> Any:
    c10d = dist.distributed_c10d
    given = inspect.signature(make).bind(*args, **kwargs).arguments
    for name in ("backend_options", "pg_options", "device_id"):
        given.pop(name, None)
    C._distributed_c10d.set_debug_level(c10d.DebugLevel.OFF)  # its checks connect through gloo
    asked = given["backend"]
    given["backend"] = c10d.Backend(_lone_backend(str(asked), given["group_rank"]))
    group, store = make(**given)
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = asked, store
    return group, store


def _lone_backend(asked: str, rank_in_group: int | None) -> str:
    """NCCL's other ranks would wait for its first."""
    if rank_in_group or ("nccl" not in asked and asked != "undefined"):
        return "fake"
    if asked == "nccl":
        return "nccl"
    return "cpu:fake,cuda:nccl"


def _give_ddp_a_hook(ddp: Any, *args: Any, **kwargs: Any) -> None:
    """DDP's own reduction asserts that it gets a result back, and the fake group gives none."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    if not ddp._comm_hooks and not _has_nccl(ddp.process_group):
        ddp.register_comm_hook(None, noop_hook)


def _receive_own_objects() -> None:
    """A pickle's bytes may be too many to follow through the device."""
    latest: dict[str, Any] = {}
    patching.before(PICKLING, lambda obj, *args, **kwargs: latest.update(sent=obj))
    patching.wrap(UNPICKLING, lambda *args, **kwargs: copy.deepcopy(latest.get("sent")))


# ---- The calls that would wait for other ranks, or leave a result as it was


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and value.is_contiguous()


def _flat(function: Function, **given: Any) -> Any:
    for name, value in given.items():
        if _is_dense(value):
            given[name] = value.view(-1)
    return function(**given)


def _summed(function: Function, tensor: Tensor, op: Any, group: Any, **given: Any) -> Any:
    is_followed = tensor.numel() <= _SUMMED_ELEMENTS and _is_dense(tensor) and tensor.dtype != torch.bool
    if op == dist.ReduceOp.SUM and is_followed:
        tensor.data.mul_(max(dist.get_world_size(group), 1))
    return function(tensor=tensor, op=op, group=group, **given)


def _gather_objects(function: Function, obj: Any, group: Any, **given: Any) -> None:
    found = given.get("object_list", given.get("object_gather_list"))
    if _has_nccl(group):  # for its buffers
        function(obj=obj, group=group, **given)
    elif found is not None:
        found[:] = [copy.deepcopy(obj) for _ in range(dist.get_world_size(group))]


def _send_objects(function: Function, group: Any, **given: Any) -> None:
    is_from_another_rank = given.get("src") or given.get("group_src")
    if _has_nccl(group) and not is_from_another_rank:
        function(group=group, **given)


def _gather(function: Function, tensor: Tensor, gather_tensor: Tensor | None, group: Any, **given: Any) -> Any:
    if tensor.is_cuda and _has_nccl(group):
        return function(tensor=tensor, gather_tensor=gather_tensor, group=group, **given)
    if gather_tensor is None:
        return dist.barrier(group, given["async_op"])
    return dist.all_gather_into_tensor(gather_tensor, tensor, group, given["async_op"])


def _scatter_objects(function: Function, scatter_object_output_list: list[Any], **given: Any) -> None:
    scattered = given["scatter_object_input_list"] or [None]
    scatter_object_output_list[:1] = scattered[:1]


def _receive(function: Function, src: int | None, **given: Any) -> int:
    """Returns the sender, as torch does."""
    if src is None:
        return 1
    return src


def _split(function: Function, split_ranks: list[list[int]], parent_pg: Any, **given: Any) -> Any:
    ranks = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    for part in split_ranks:
        if 0 in part:
            return dist.new_group([ranks[position] for position in part])
    return None


_NEWER = ("all_gather_single", "reduce_scatter_single", "gather_single", "gather_into_tensor", "split_group")
_REPLACEMENTS: dict[Target, Function] = {
    Target("torch.distributed", name, _FILL_IN, is_optional=name in _NEWER): replacement
    for replacement, names in (
        (_flat, ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single")),
        (_summed, ("all_reduce", "reduce")),
        (_gather_objects, ("all_gather_object", "gather_object")),
        (_gather, ("gather_single", "gather_into_tensor")),
        (_scatter_objects, ("scatter_object_list",)),
        (_send_objects, ("broadcast_object_list", "send_object_list")),
        (do_nothing, ("monitored_barrier",)),
        (_receive, ("recv", "recv_object_list")),
        (_split, ("split_group",)),
    )
    for name in names
}

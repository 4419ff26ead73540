"""Every private torch name that we use. When a torch release breaks us, the repair is in this file."""

import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_memviz.events import Allocations
from lightning_memviz.records import HOST

SUPPORTED = "2.5 to 2.16"
_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C

# ---- The profiler


class Range(NamedTuple):
    start: int
    end: int
    name: str | None  # None for an autograd node
    sequence_nr: int


def start_profiler(*, labels: bool, operators: bool) -> None:
    """Record allocations and autograd nodes, and if asked ``record_function`` labels and operators too.

    torch records those itself, but will not start without Kineto. Prepared for the CPU, Kineto would copy every
    event, and on a GPU have CUPTI trace every CUDA call; prepared for nothing, it traces everything. So it is
    prepared for MTIA, where it finds nothing to do.
    """
    api = _C._profiler
    config = api.ProfilerConfig(api.ProfilerState.KINETO, False, True, False, False, False, api._ExperimentalConfig())
    scopes = {api.RecordScope.BACKWARD_FUNCTION}
    if labels:
        scopes.add(api.RecordScope.USER_SCOPE)
    if operators:
        scopes.add(api.RecordScope.FUNCTION)
    _ = _C._autograd._disable_profiler  # never start what could not be stopped
    quieten = "KINETO_LOG_LEVEL" not in os.environ  # read on first use; otherwise each session prints two lines
    if quieten:
        os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        _C._autograd._prepare_profiler(config, {api.ProfilerActivity.MTIA})
        _C._autograd._enable_profiler(config, {api.ProfilerActivity.CPU}, scopes)
    finally:
        if quieten:
            del os.environ["KINETO_LOG_LEVEL"]


def stop_profiler() -> Any:
    return _C._autograd._disable_profiler()


def profiler_probe() -> Callable[[], bool]:
    """A function that tells whether a profiler is recording the calling thread."""
    probe: Callable[[], bool] = _C._autograd._profiler_enabled
    return probe


def sequence_probe() -> Callable[[], int]:
    """A function that gives the number of the calling thread's next autograd node."""
    probe: Callable[[], int] = _C._autograd._get_sequence_nr
    return probe


def python_profiler_is_recording() -> bool:
    """Set by torch's public profilers, and never by our session."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def scheduled_profiler_is_waiting() -> bool:
    """Whether a ``torch.profiler.profile`` is in its wait or warm-up steps, when it does not count as enabled."""
    if "ProfilerStep" not in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return False
    # Only `__exit__` erases that key, so after `stop()` it stays for good. Ask the profilers themselves.
    kinds = (torch.profiler.profile, *torch.profiler.profile.__subclasses__())
    return any(
        found.current_action == torch.profiler.ProfilerAction.WARMUP
        or found.profiler is None
        or found.profiler.kineto_results is None
        for found in gc.get_referrers(*kinds)
        if type(found) in kinds
    )


def read_events(
    result: Any, devices: dict[str, Allocations], ranges: list[Range], *, host_only: bool, named: bool, limit: int
) -> bool:
    """Add a session's events to ``devices`` and ``ranges``. False if there are more than ``limit``.

    This loop is most of a traced batch's cost, and each attribute read crosses into C++: read few.
    """
    api = _C._profiler
    allocation, operator, failure = api._ExtraFields_Allocation, api._ExtraFields_TorchOp, api._ExtraFields_OutOfMemory
    backward = api.RecordScope.BACKWARD_FUNCTION
    host = devices.setdefault(HOST, Allocations())
    by_device: dict[torch.device, Allocations] = {}
    events = result.experimental_event_tree()
    for event in events:  # grows as we go
        fields = event.extra_fields
        kind = type(fields)
        if kind is allocation:
            into = host
            if not host_only:
                device = fields.device
                into = by_device.get(device) or by_device.setdefault(device, _events_of(devices, device))
            into.time.append(event.start_time_ns)
            into.address.append(fields.ptr)
            into.size.append(fields.alloc_size)
            if into is not host:  # the host's total counts only what was allocated under a profiler
                into.total.append(fields.total_allocated)
                into.peak_reserved = max(into.peak_reserved or 0, fields.total_reserved)
        elif kind is operator:
            name = event.name if named and fields.scope != backward else None
            ranges.append(Range(event.start_time_ns, event.end_time_ns, name, fields.sequence_number))
            events.extend(event.children)
            if len(events) > limit:
                return False
        elif kind is failure:
            # It does not say which device failed; the exception will.
            host.failed = max(host.failed or 0, event.start_time_ns)
        else:  # torch nests by time alone, so a span of any kind may hold allocations
            events.extend(event.children)
    return len(events) <= limit


def _events_of(devices: dict[str, Allocations], device: torch.device) -> Allocations:
    return devices.setdefault(HOST if device.type == HOST else str(device), Allocations())


@functools.cache
def cpp_log_level() -> ctypes.c_int:
    """The threshold of c10's log (1 shows warnings, 2 hides them); an unconnected value where it cannot be found."""
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int(0)


# ---- Modules

MODULE_INTERNALS = frozenset(vars(nn.Module()))
WRAPPER_STATE = "__composable_api"  # begins the attributes that fully_shard puts on a module
_WRAPPED_CHILDREN = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module")
_ALIASED_CHILD = "_original_module"  # Fabric's second reference to the module that it wraps


def children(module: nn.Module) -> Any:
    return module._modules


def own_parameters(module: nn.Module) -> Any:
    return module._parameters


def own_buffers(module: nn.Module) -> Any:
    return module._buffers


def module_contents(state: Any) -> list[Any]:
    """The parameters, buffers and children in a module's ``__dict__``."""
    found = (state.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [held for held in found if issubclass(type(held), dict)]


def is_wrapper_child(name: str) -> bool:
    """Whether this child's name was made up by a wrapper, and so is no part of the user's path."""
    return name in _WRAPPED_CHILDREN or name == _ALIASED_CHILD


def is_compile_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_compiled_in_place(module: nn.Module) -> bool:
    """By ``module.compile()``, or by Lightning from a compiled LightningModule. Its hooks would run compiled."""
    state = module.__dict__
    return state.get("_compiled_call_impl") is not None or state.get("_compiler_ctx") is not None


def is_compiled_function(function: Any) -> bool:
    marks = getattr(getattr(function, "__func__", function), "__dict__", ())
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo out of a function. Dynamo is slow to import, and until it is imported nothing is compiled."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


# ---- Tensors and graphs


def without_overrides() -> AbstractContextManager[None]:
    """Keeps the ``__torch_function__`` of the user's subclasses and modes from running."""
    guard: AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The dense tensors behind a sparse one or a wrapper subclass (DTensor and the like), else None."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    if _C._dispatch_keys(tensor).has(_C.DispatchKey.Python):
        names = ("_local_tensor", "elem", *getattr(tensor, "__dict__", ()))
        found = (_stored_attribute(tensor, name) for name in dict.fromkeys(names))
        return [inner for inner in found if issubclass(type(inner), Tensor)] or None
    return None


def _stored_attribute(tensor: Tensor, name: str) -> Any:
    try:
        return object.__getattribute__(tensor, name)
    except AttributeError:
        return None


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version(tensor: Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version


def saved_by(node: Any) -> list[Any]:
    """What an autograd node keeps for backward: a tensor, a hook's packed form, or None for each slot."""
    saved: list[Any] = []
    kind: Any = type(node)
    for name in _saved_slots(kind):
        try:
            raw = getattr(node, name)
            if hasattr(_C._autograd.SavedTensor, "data"):
                saved += [slot.data for slot in (raw if type(raw) is tuple else (raw,))]
            else:
                saved += _unpack_without_hooks(node, name)
        except RuntimeError:  # backward has freed it
            saved.append(None)
    return saved


@functools.cache
def _saved_slots(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


class _HookCalled(Exception):
    pass


def _unpack_without_hooks(node: Any, raw_name: str) -> list[Any]:
    """Older torch shows a saved tensor only by unpacking it, which could rerun a checkpoint. Stop any such call."""

    def refuse(frame: Any, event: str, arg: Any) -> None:
        if event == "call":
            raise _HookCalled

    if sys.getprofile() is not None:
        return []
    name = "saved_tensors" if raw_name == "_raw_saved_tensors" else raw_name.removeprefix("_raw")
    sys.setprofile(refuse)
    try:
        value = getattr(node, name)
    except _HookCalled:
        return []
    finally:
        sys.setprofile(None)
    return list(value) if type(value) is tuple else [value]


# ---- Distributed


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def ddp_bucket_bytes(ddp: Any) -> int:
    """The sizes listed are of the first layout, but their sum holds for any."""
    sizes = str(ddp._get_ddp_logging_data().get("bucket_sizes", ""))
    return sum(int(size) for size in sizes.split(",") if size.strip())


def ddp_may_rebuild(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets


def ddp_usage_map(ddp: Any) -> Tensor | None:
    found: Tensor | None = ddp.reducer._get_local_used_map()
    return found


class FlatPart(NamedTuple):
    module: nn.Module
    name: str
    local_numel: int
    full_numel: int


class FlatUnit(NamedTuple):
    """One FSDP1 unit on this rank."""

    parameter: Tensor
    shard: Tensor
    gradients: list[Tensor]
    gathered: list[Tensor]
    parts: list[FlatPart]
    originals: list[Tensor]  # with use_orig_params, the parameter of each part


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
    gradients = [flat.grad, *_present(flat, "_saved_grad_shard", "_cpu_grad")]
    gradients = [gradient for gradient in gradients if gradient is not None]
    gathered = _present(flat, "_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
    gathered += [gradient for gradient in gradients if gradient.numel() != shard.numel()]
    gradients = [gradient for gradient in gradients if gradient.numel() == shard.numel()]
    return FlatUnit(flat, shard, gradients, gathered, parts, list(flat._params or ()))


def fsdp1_is_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


FSDP1_LABELS = tuple(f"FullyShardedDataParallel._{name}" for name in ("pre_", "post_"))


class ShardedUnit(NamedTuple):
    """One FSDP2 unit on this rank."""

    label: str  # its name in FSDP's profiler labels
    parameters: list[tuple[nn.Module, str, Tensor]]
    gathered: list[Tensor]


def is_fsdp2(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp2_units(module: nn.Module) -> Iterator[ShardedUnit]:
    state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        parameters, gathered = [], []
        for each in group.fsdp_params:
            parameters.append((each._module_info.module, each._module_info.param_name, each.sharded_param))
            unsharded = getattr(each, "_unsharded_param", None)
            gathered += each.all_gather_outputs
            gathered += _present(each, "unsharded_accumulated_grad", "_sharded_post_forward_param_data")
            gathered += _present(unsharded, "grad")
        yield ShardedUnit(group._module_fqn or "", parameters, gathered)


def fsdp2_buffers(module: nn.Module) -> list[Any]:
    """Nested tuples with the collectives' buffers that are still held. All units under one root share them."""
    context = type(module)._get_fsdp_state(module)._comm_ctx  # type: ignore[attr-defined]
    return _present(context, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


COLLECTIVE_OPERATORS = ("_c10d_functional::", "_c10d_functional_autograd::", "_dtensor::")


def _present(owner: Any, *names: str) -> list[Any]:
    return [value for name in names if (value := getattr(owner, name, None)) is not None]

"""Every private torch name that we use. When a torch release breaks us, the repair is in this file."""

import ctypes
import functools
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_memviz.events import Allocations
from lightning_memviz.units import KIB, MIB

SUPPORTED = "2.5 to 2.16"
_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C


class Functions(NamedTuple):
    """Python functions of torch's, by name. A name or a module that this release does not have does no harm."""

    modules: tuple[str, ...]
    names: tuple[str, ...]


# ---- The profiler


def start_profiler() -> None:
    """Record the host's allocations, and no ranges: one that outlived the session would end in freed memory.

    torch records those itself, but will not start without Kineto. Prepared for the CPU, Kineto would copy every
    event, and on a GPU have CUPTI trace every CUDA call; prepared for nothing, it traces everything. So it is
    prepared for MTIA, where it finds nothing to do.
    """
    api = _C._profiler
    config = api.ProfilerConfig(api.ProfilerState.KINETO, False, True, False, False, False, api._ExperimentalConfig())
    scopes = {api.RecordScope.STATIC_RUNTIME_MODEL}  # one that training never enters: an empty set means all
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


def profiler_is_recording() -> bool:
    """Whether a profiler is recording the calling thread."""
    return bool(_C._autograd._profiler_enabled())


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


def read_host_events(result: Any, into: Allocations) -> None:
    """This loop is most of a traced batch's cost, and each attribute read crosses into C++: read few."""
    allocation, failure = _C._profiler._ExtraFields_Allocation, _C._profiler._ExtraFields_OutOfMemory
    events = result.experimental_event_tree()
    for event in events:  # grows as we go
        fields = event.extra_fields
        kind = type(fields)
        if kind is allocation:
            into.time.append(event.start_time_ns)
            into.address.append(fields.ptr)
            into.size.append(fields.alloc_size)
        elif kind is failure:
            into.failed = max(into.failed or 0, event.start_time_ns)
        else:  # torch nests by time alone, so a span of any kind may hold allocations
            events.extend(event.children)


@functools.cache
def cpp_log_level() -> ctypes.c_int:
    """The threshold of c10's log (1 shows warnings, 2 hides them); an unconnected value where it cannot be found."""
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(_C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int(0)


# ---- The CUDA allocator

RECORD_HISTORY = Functions(("torch.cuda.memory",), ("_record_memory_history",))
GRAPH_REPLAY = Functions(("torch.cuda.graphs",), ("replay",))
_DEFAULT_WORKSPACE, _HOPPER_WORKSPACE, _GFX94_WORKSPACE = 8_519_680, 32 * MIB, 128 * MIB


def history_is_on() -> bool:
    return bool(_C._cuda_isHistoryEnabled())


def start_history(max_entries: int) -> None:
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", max_entries=max_entries)


def stop_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def snapshot() -> dict[str, Any]:
    found: dict[str, Any] = torch.cuda.memory._snapshot()
    return found


def attach_out_of_memory_observer(observer: Callable[[int, int, int, int], None]) -> None:
    """It gets the device, the size asked for, the most that may be reserved, and the free bytes. It stays for good."""
    _C._cuda_attach_out_of_memory_observer(observer)


def blas_workspace_sizes(device: torch.device) -> set[int]:
    """The sizes of the workspaces that cuBLAS and cuBLASLt keep. Older torch does not tell them."""
    if hasattr(_C, "_cuda_getCublasWorkspaceSize"):
        return {_C._cuda_getCublasWorkspaceSize(), _C._cuda_getCublasLtWorkspaceSize()}
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    light = int(os.environ.get("CUBLASLT_WORKSPACE_SIZE", 1024)) * KIB
    if configured:
        return {sum(int(size) * KIB * int(count) for size, count in configured), light}
    if torch.version.hip:
        return {_HOPPER_WORKSPACE, _GFX94_WORKSPACE}
    hopper_or_later = torch.cuda.get_device_capability(device) >= (9, 0)
    return {_DEFAULT_WORKSPACE, _HOPPER_WORKSPACE if hopper_or_later else _DEFAULT_WORKSPACE, light}


# ---- Modules

MODULE_CALL = "_wrapped_call_impl"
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
    """By ``module.compile()``, or by Lightning from a compiled LightningModule."""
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


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """For a function that Python calls while compiled code is running. Dynamo would compile it too."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(function.__code__)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``hide_from_dynamo``, and for all that the function calls."""
    set_eval_frame = _C._dynamo.eval_frame.set_eval_frame

    def call(*args: Any) -> Any:
        before = set_eval_frame(None)
        try:
            return function(*args)
        finally:
            set_eval_frame(before)

    hide_from_dynamo(call)
    return call


COMPILE_START = Functions(("torch._dynamo.callback",), ("run_start_callbacks",))


def on_compile_end(start: FrameType, callback: Callable[..., None]) -> Callable[[], None]:
    """Given the frame of ``COMPILE_START``. Returns a function that takes the callback away again."""
    callbacks = start.f_locals["self"].end_callbacks
    callbacks.append(callback)
    return lambda: callbacks.remove(callback) if callback in callbacks else None


# ---- Tensors and graphs

RUN_BACKWARD = Functions(("torch.autograd.graph",), ("_engine_run_backward",))


def backward_roots(call: FrameType) -> list[Any]:
    """The nodes at which a call of ``RUN_BACKWARD`` starts."""
    with without_overrides():
        return [root.grad_fn if isinstance(root, Tensor) else root.node for root in call.f_locals["t_outputs"]]


def backward_creates_graph(call: FrameType) -> bool:
    arguments = call.f_locals
    return bool(arguments["args"][2] if len(arguments["args"]) > 2 else arguments["kwargs"].get("create_graph"))


def compiles_backward() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def sequence_probe() -> Callable[[], int]:
    """A function that gives the number of the calling thread's next autograd node."""
    probe: Callable[[], int] = _C._autograd._get_sequence_nr
    return probe


def sequence_nr_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def accumulates_gradient(node: Any) -> bool:
    return type(node) is _C._functions.AccumulateGrad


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


def ddp_bucket_sizes(ddp: Any) -> tuple[list[int], list[int]]:
    """Those of the first layout, and those of the rebuilt one once DDP has noted them. Both have the same sum."""
    data = ddp._get_ddp_logging_data()
    first, rebuilt = (re.findall(r"\d+", str(data.get(key, ""))) for key in ("bucket_sizes", "rebuilt_bucket_sizes"))
    return list(map(int, first)), list(map(int, rebuilt))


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


FSDP1_SHARDING = Functions(
    ("torch.distributed.fsdp._runtime_utils",),
    ("_pre_forward", "_post_forward", "_pre_backward_hook", "_post_backward_hook", "_unshard", "_reshard"),
)


def fsdp1_served_module(call: FrameType) -> nn.Module | None:
    """The module whose unit a call of ``FSDP1_SHARDING`` works for."""
    return getattr(call.f_locals.get("handle"), "_fully_sharded_module", None)


class ShardedUnit(NamedTuple):
    """One FSDP2 unit on this rank."""

    group: object
    parameters: list[tuple[nn.Module, str, Tensor]]
    gathered: list[Tensor]


_FSDP2_GROUPS = tuple(
    f"torch.distributed.{home}._fsdp_param_group" for home in ("fsdp._fully_shard", "_composable.fsdp")
)
# Methods of a unit's `group`:
FSDP2_SHARDING = Functions(
    _FSDP2_GROUPS, ("pre_forward", "pre_backward", "post_backward", "unshard", "wait_for_unshard", "reshard")
)
FSDP2_AFTER_FORWARD = Functions(_FSDP2_GROUPS, ("post_forward",))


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
        yield ShardedUnit(group, parameters, gathered)


def fsdp2_buffers(module: nn.Module) -> list[Any]:
    """Nested tuples with the collectives' buffers that are still held. All units under one root share them."""
    context = type(module)._get_fsdp_state(module)._comm_ctx  # type: ignore[attr-defined]
    return _present(context, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


COLLECTIVES = Functions(
    ("torch.distributed._functional_collectives", "torch.distributed.tensor._collective_utils"),
    (
        "all_reduce",
        "all_gather_tensor",
        "all_gather_single",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_to_all_single",
        "shard_dim_alltoall",
    ),
)


def _present(owner: Any, *names: str) -> list[Any]:
    return [value for name in names if (value := getattr(owner, name, None)) is not None]

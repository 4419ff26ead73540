"""Sets torch up for the stand-in."""

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import ContextProp

from lightning_memviz import patching
from lightning_memviz.capture.torch_private import C
from lightning_memviz.inert import do_nothing
from lightning_memviz.patching import Function, Target

_OFF, _NO_BENCHMARK = "keep an old cuDNN off in a plan", "keep cuDNN from timing kernels that do nothing"
CUDNN_SWITCHES = [Target("torch._C", name, _OFF) for name in ("_set_cudnn_enabled", "_set_sdp_use_cudnn")]
CUDNN_ENABLED = Target("torch.backends.cudnn", "__class__.enabled", _OFF)
BENCHMARK_SWITCH = Target("torch._C", "_set_cudnn_benchmark", _NO_BENCHMARK)
BENCHMARK = Target("torch.backends.cudnn", "__class__.benchmark", _NO_BENCHMARK)
NVML_COUNT = Target("torch.cuda", "_device_count_nvml", "count the devices of a plan")
INITIALIZERS = [
    Target("torch.nn.init", name, "initialize weights that have no values")
    for name in ("_no_grad_trunc_normal_", "orthogonal_")
]


def keep_cudnn_off() -> None:
    for target in CUDNN_SWITCHES:
        getattr(C, target.name)(False)
        patching.replace(target, lambda setter: do_nothing)
    patching.replace(CUDNN_ENABLED, lambda usual: ContextProp(C._get_cudnn_enabled, do_nothing))


def keep_cudnn_from_benchmarking() -> Callable[[], bool]:
    """Kernels take no time, so it could not choose. The result tells whether the script has asked for it."""
    asked: list[bool] = []
    patching.replace(BENCHMARK_SWITCH, lambda setter: asked.append)
    patching.replace(BENCHMARK, lambda usual: ContextProp(C._get_cudnn_benchmark, asked.append))
    return lambda: any(asked)


def counter(name: str) -> int:
    """Returns one of the allocator's counts of events, or `max_split_size`."""
    if not torch.cuda.is_initialized():
        return 0
    return int(C._cuda_memoryStats(0).get(name, 0))


def count_devices_without_nvml() -> None:
    """torch's count by NVML obeys CUDA_VISIBLE_DEVICES, which a plan leaves empty."""
    patching.wrap(NVML_COUNT, lambda count: -1)


def initialize_without_values() -> None:
    """One of these draws again until all values are within bounds, and the other needs cuSOLVER."""
    for target in INITIALIZERS:
        patching.wrap(target, _initialize)


def _initialize(initialize: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.is_cuda:
        return torch.nn.init.normal_(tensor)
    return initialize(tensor, *args, **kwargs)

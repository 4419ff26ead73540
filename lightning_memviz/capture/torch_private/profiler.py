"""Runs torch's profiler, to record the CPU's allocations."""

import contextlib
import ctypes
import functools
import gc
import os
import warnings
from typing import Any

import torch

from lightning_memviz.capture.torch_private import C
from lightning_memviz.model.events import DeviceEvents
from lightning_memviz.patching import Target

_GIVE_WAY = "give way to your own profiler"
OTHER_PROFILERS = (
    Target("torch.autograd.profiler", "_prepare_profiler", _GIVE_WAY),
    Target("torch.autograd.profiler", "_enable_profiler", _GIVE_WAY),  # emit_itt and emit_nvtx prepare nothing
    Target("torch.autograd.profiler_legacy", "_enable_profiler_legacy", _GIVE_WAY, is_optional=True),
)
_CONFIG_LOADER = "_ZN9libkineto12ConfigLoader"
_NO_COPY_IN_KINETO = r"Failed to recover relationship between all profiler and kineto events: \d+ vs\. 0 "


def start_profiler() -> None:
    """Records the host's allocations, and no ranges: one that outlived the session would end in freed memory.

    torch records those itself, but will not start without Kineto. Prepared for the CPU, Kineto would copy every
    event, and on a GPU have CUPTI trace every CUDA call; prepared for nothing, it traces everything. So it is
    prepared for MTIA, where it finds nothing to do.
    """
    _ = C._autograd._disable_profiler  # never start what could not be stopped
    prepare_kineto()
    _enable()


def prepare_kineto() -> None:
    """Gives Kineto a new trace.

    Kineto has one trace for the whole process. Each session that stops ends it, and crashes if there is none.
    """
    quieten = "KINETO_LOG_LEVEL" not in os.environ  # read on first use; otherwise each session prints two lines
    if quieten:
        os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        C._autograd._prepare_profiler(_config(), {C._profiler.ProfilerActivity.MTIA})
    finally:
        if quieten:
            del os.environ["KINETO_LOG_LEVEL"]


def release_kineto() -> None:
    """Ends the trace that another thread's session began. That session goes on recording."""
    _enable()
    stop_profiler()


def _enable() -> None:
    scopes = {C._profiler.RecordScope.STATIC_RUNTIME_MODEL}  # one that training never enters: an empty set means all
    C._autograd._enable_profiler(_config(), {C._profiler.ProfilerActivity.CPU}, scopes)


def _config() -> Any:
    api = C._profiler
    return api.ProfilerConfig(api.ProfilerState.KINETO, False, True, False, False, False, api._ExperimentalConfig())


def stop_profiler() -> Any:
    return C._autograd._disable_profiler()


def stop_kinetos_thread() -> None:
    """Stops Kineto's thread.

    Kineto's first use starts a thread that polls for settings. A forked child would hang on it at exit.
    """
    if "KINETO_USE_DAEMON" in os.environ:  # then the thread is the user's
        return
    library = ctypes.CDLL(C.__file__)
    with contextlib.suppress(AttributeError):  # this build has no Kineto, or hides it
        instance = library[f"{_CONFIG_LOADER}8instanceEv"]
        stop_thread = library[f"{_CONFIG_LOADER}10stopThreadEv"]
        instance.restype = ctypes.c_void_p
        stop_thread(ctypes.c_void_p(instance()))


def hide_warning_of_stopping() -> None:
    """Hides the warning that torch gives when our session stops.

    Inside an autograd function, torch's C++ warnings become Python's. A new filter resets those shown once.
    """
    if not any(getattr(message, "pattern", None) == _NO_COPY_IN_KINETO for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _NO_COPY_IN_KINETO)


def profiler_is_recording() -> bool:
    """Tells whether a profiler is recording the calling thread."""
    return bool(C._autograd._profiler_enabled())


def python_profiler_is_recording() -> bool:
    """Reads a flag that torch's public profilers set, and our session never does."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def scheduled_profiler_is_waiting() -> bool:
    """Tells whether a ``torch.profiler.profile`` is in its wait or warm-up steps, when it does not count as enabled."""
    if "ProfilerStep" not in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return False
    # Only `__exit__` erases that key, so after `stop()` it stays for good. Ask the profilers themselves.
    kinds = (torch.profiler.profile, *torch.profiler.profile.__subclasses__())
    return any(_is_waiting(each) for each in gc.get_referrers(*kinds) if type(each) in kinds)


def _is_waiting(profile: Any) -> bool:
    if profile.current_action == torch.profiler.ProfilerAction.WARMUP:
        return True
    return profile.profiler is None or profile.profiler.kineto_results is None


def read_host_events(result: Any, into: DeviceEvents) -> None:
    """Reads the allocations, frees and failures of a session.

    This loop is most of a traced batch's cost, and each attribute read crosses into C++: read few.
    """
    allocation = C._profiler._ExtraFields_Allocation
    failure = C._profiler._ExtraFields_OutOfMemory
    # Through their getters, the fields are read without a look-up in the class each time.
    properties = vars(C._profiler._ProfilerEvent)
    fields_of = properties["extra_fields"].fget
    time_of = properties["start_time_ns"].fget
    address_of = allocation.ptr.fget
    size_of = allocation.alloc_size.fget
    add = into.events.append
    events = result.experimental_event_tree()
    for event in events:  # grows as we go
        fields = fields_of(event)
        kind = type(fields)
        if kind is allocation:
            add((time_of(event), address_of(fields), size_of(fields), 0, None, None))
        elif kind is failure:
            into.failure_time = max(into.failure_time or 0, event.start_time_ns)
        else:  # torch nests by time alone, so a span of any kind may hold allocations
            events.extend(event.children)


@functools.cache
def cpp_log_level() -> ctypes.c_int:
    """Returns the threshold of c10's log, where 1 shows warnings and 2 hides them.

    Where it cannot be found, this is a value that is connected to nothing.
    """
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int(0)

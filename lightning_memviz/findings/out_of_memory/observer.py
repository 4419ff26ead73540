"""Takes the state of the live run when an allocation fails."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from lightning_memviz.analysis.held import Held
from lightning_memviz.capture import counters
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.scan.scanner import TensorScanner
from lightning_memviz.capture.torch_private.allocator import attach_out_of_memory_observer, take_snapshot
from lightning_memviz.capture.torch_private.dynamo import outside_dynamo
from lightning_memviz.capture.torch_private.tensors import without_overrides
from lightning_memviz.findings.out_of_memory import error
from lightning_memviz.findings.out_of_memory.post_mortem import Evidence
from lightning_memviz.model.events import FailedAllocation
from lightning_memviz.model.labels import HOST
from lightning_memviz.replay.allocator_history import has_expandable_segments, is_private

_MAX_SCANS = 16  # in one batch. cuDNN can fail and recover many times, and later failures reuse the last scan.


class OutOfMemoryObserver:
    """Until ``close``, it keeps the state of the last CUDA allocation that failed, taken at the failure itself.

    Args:
        attempt: Keeps an error of ours from reaching the allocator.
    """

    def __init__(self, adapter: TrainingAdapter, attempt: Callable[[str], AbstractContextManager[None]]) -> None:
        self._adapter, self._attempt = adapter, attempt
        self._thread = threading.get_ident()
        self._observed: Evidence | None = None
        self._failures = 0
        _observers.add(self)
        if _has_caching_allocator(str(adapter.device)):
            _attach_to_allocator()

    def close(self) -> None:
        _observers.discard(self)

    def forget(self) -> None:
        """The run has gone on, so the user or torch caught the error."""
        self._observed, self._failures = None, 0

    def evidence(self, exception: BaseException | None) -> Evidence | None:
        """None if the run did not end for lack of memory. Without the exception, the last failure is the cause."""
        found = self._observed
        if exception is not None:
            if not (cause := error.out_of_memory_in(exception)):
                return None
            failure = error.read_message(cause, self._adapter.device)
            if not found or found.failure.device != failure.device or not isinstance(cause, torch.OutOfMemoryError):
                found = self._examine(failure, error.stack_of(exception, cause), None)
                found = found._replace(is_in_trace=failure.device == HOST or isinstance(cause, torch.OutOfMemoryError))
        if not found or found.unused is None or not _has_caching_allocator(found.failure.device):
            return found and found._replace(unused=None)
        snapshot, index = take_snapshot(), torch.device(found.failure.device).index
        private = [segment for segment in snapshot["segments"] if segment["device"] == index and is_private(segment)]
        unusable = sum(segment["total_size"] - segment["allocated_size"] for segment in private)
        return found._replace(
            unused=max(found.unused - unusable, 0), expandable_segments=has_expandable_segments(snapshot)
        )

    def on_failure(self, index: int, size: int, limit: int, free: int) -> None:
        with self._attempt("look at a failed allocation"):
            earlier, self._observed = self._observed, None
            self._failures += 1
            device = f"cuda:{index}"
            reserved = counters.read_device(torch.device(device)).reserved or 0
            failure = FailedAllocation(device, size, max(min(free, limit - reserved), 0))
            may_reuse = earlier and earlier.failure.device == device and self._failures > _MAX_SCANS
            held = earlier.held if earlier and may_reuse else None
            self._observed = self._examine(failure, error.current_stack(self._thread), held)

    def _examine(self, failure: FailedAllocation, stack: error.Stack, held: Held | None) -> Evidence:
        scanner = TensorScanner(self._adapter)
        state = counters.read_device(torch.device(failure.device))
        if held is None:
            with without_overrides():
                storages = scanner.everything(results=error.local_values(stack))
            held = Held.from_scan(storages.get(failure.device, {}).values(), state.allocated)
        if failure.free is None and state.capacity is not None and state.used is not None:
            failure = failure._replace(free=state.capacity - state.used)
        unused = None if state.reserved is None or state.allocated is None else state.reserved - state.allocated
        return Evidence(error.locate(failure, stack, scanner.layers), held, unused)


_observers: weakref.WeakSet[OutOfMemoryObserver] = weakref.WeakSet()


@functools.cache  # torch cannot take an observer away, so one serves all runs of the process
def _attach_to_allocator() -> None:
    def on_failure(*details: int) -> None:
        for observer in list(_observers):
            observer.on_failure(*details)

    with contextlib.suppress(AttributeError, RuntimeError):
        attach_out_of_memory_observer(outside_dynamo(on_failure))


def _has_caching_allocator(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.get_allocator_backend() == "native"

"""This module chooses when to examine a failed allocation, and which failure has ended the run."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.out_of_memory import error, state
from lightning_memviz.model.events import FailureState
from lightning_memviz.model.labels import HOST

_MAX_SCANS = 16  # in one batch. cuDNN can fail and recover many times, and later failures reuse the last scan.


class OutOfMemoryObserver:
    """Until ``close``, the observer keeps the state of the last CUDA allocation that failed, taken at the failure.

    Args:
        attempt: Keeps an error of ours from reaching the allocator.
    """

    def __init__(self, adapter: TrainingAdapter, attempt: Callable[[str], AbstractContextManager[None]]) -> None:
        self._adapter = adapter
        self._attempt = attempt
        self._thread = threading.get_ident()
        self._observed: FailureState | None = None
        self.failures = 0
        self._device: torch.device | None = None
        _observers.add(self)
        self.follow_device()

    def follow_device(self) -> None:
        """Attaches to the model's device if it has changed. A model may be moved to the GPU after its first call."""
        if self._adapter.device != self._device:
            self._device = self._adapter.device
            if state.has_caching_allocator(str(self._device)):
                _attach_to_allocator()

    def close(self) -> None:
        _observers.discard(self)

    @property
    def has_failure(self) -> bool:
        return self._observed is not None

    def forget(self) -> None:
        """Forgets the failures. The run has gone on, so the user or torch caught the error."""
        self._observed = None
        self.failures = 0

    def fatal(self, exception: BaseException | None) -> FailureState | None:
        """Returns the failure that ended the run, or None if the run did not end for lack of memory.

        Without the exception, the last failure is the cause.
        """
        found = self._observed
        if exception is not None:
            found = self._failure_behind(exception)
        if not found:
            return None
        return state.with_allocators_details(found)

    def on_failure(self, *details: int) -> None:
        with self._attempt("look at a failed allocation"):
            earlier = self._observed
            self._observed = None
            self.failures += 1
            failed = state.allocators_failure(*details)
            scanned = None
            if earlier and earlier.allocation.device == failed.device and self.failures > _MAX_SCANS:
                scanned = earlier.scanned
            self._observed = state.examine(self._adapter, failed, error.current_stack(self._thread), scanned)

    def _failure_behind(self, exception: BaseException) -> FailureState | None:
        found = self._observed
        cause = error.out_of_memory_in(exception)
        if not cause:
            return None
        failed = error.read_message(cause, self._adapter.device)
        is_allocators = isinstance(cause, torch.OutOfMemoryError)
        if not found or found.allocation.device != failed.device or not is_allocators:
            found = state.examine(self._adapter, failed, error.stack_of(exception, cause))
            found = found._replace(is_in_trace=failed.device == HOST or is_allocators)
        if cause.__context__ and error.out_of_memory_in(cause.__context__):
            found = found._replace(allocation=replace(found.allocation, is_a_retry=True))
        return found


_observers: weakref.WeakSet[OutOfMemoryObserver] = weakref.WeakSet()


@functools.cache  # torch cannot take an observer away, so one serves all runs of the process
def _attach_to_allocator() -> None:
    def on_failure(*details: int) -> None:
        for observer in list(_observers):
            observer.on_failure(*details)

    state.call_at_each_failure(on_failure)

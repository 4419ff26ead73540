"""Gathers the evidence for an out-of-memory post-mortem."""

import contextlib
import functools
import threading
import weakref
from typing import NamedTuple

import torch

from lightning_memviz import allocator_history
from lightning_memviz.analysis import postmortem
from lightning_memviz.analysis.job import Batch, worst_of
from lightning_memviz.analysis.postmortem import Held, Pool
from lightning_memviz.capture import counters, failure, torch_private
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.subject import Subject
from lightning_memviz.events import Failure, Request
from lightning_memviz.records import HOST, Capture, Finding, Position, Trace
from lightning_memviz.run.guard import Guard

_MAX_SCANS = 16  # in one batch. cuDNN can fail and recover many times, and later failures reuse the last scan.


class Evidence(NamedTuple):
    failure: Failure
    held: Held
    idle: int | None  # reserved, and in use by no tensor
    free: int | None

    def post_mortem(self, capture: Capture, position: Position | None, shapes: str, trace: Trace | None) -> Finding:
        """``trace`` is that of the failed batch, if it was being traced."""
        failed, held = self.failure, self.held
        for ledger in trace.ledgers if trace else ():
            if ledger.device == failed.device and ledger.measured and ledger.failed_at is not None:
                failed = postmortem.with_traced_place(failed, ledger, ledger.failed_at)
                held = Held.from_ledger(ledger, ledger.failed_at)
        whole = [each for each in capture.traces if each.complete]
        last = worst_of(Batch.of(capture, each, ledger) for each in whole[-1:] for ledger in each.ledgers)
        pool = None
        if self.idle is not None and self.free is not None and _has_caching_allocator(failed.device):
            pool = Pool(self.idle, self.free, allocator_history.has_expandable_segments(torch_private.snapshot()))
        return postmortem.account(failed, capture.rank, position, shapes, held, last, pool)


class OutOfMemory:
    """Until ``close``, keeps the state of the last CUDA allocation that failed, taken at the failure itself."""

    def __init__(self, subject: Subject, guard: Guard) -> None:
        self._subject, self._guard = subject, guard
        self._thread = threading.get_ident()
        self._observed: Evidence | None = None
        self._failures = 0
        _observing.add(self)
        if _has_caching_allocator(str(subject.device)):
            _attach_observer()

    def close(self) -> None:
        _observing.discard(self)

    def forget(self) -> None:
        """The run has gone on, so the user or torch caught the error."""
        self._observed, self._failures = None, 0

    def evidence(self, exception: BaseException | None) -> Evidence | None:
        """None if the run did not end for lack of memory. Without the exception, the last failure is the cause."""
        if exception is None:
            return self._observed
        if not (error := failure.out_of_memory_in(exception)):
            return None
        request = failure.read_message(error, self._subject.device)
        observed = self._observed
        if observed and observed.failure.device == request.device and isinstance(error, torch.OutOfMemoryError):
            return observed
        return self._examine(request, failure.stack_of(error), None)

    def observe(self, index: int, size: int, limit: int, free: int) -> None:
        with self._guard.attempt("look at a failed allocation"):
            earlier, self._observed = self._observed, None
            self._failures += 1
            device = f"cuda:{index}"
            reserved = counters.read_device(torch.device(device)).reserved or 0
            request = Request(device, size, max(min(free, limit - reserved), 0))
            reuse = earlier and earlier.failure.device == device and self._failures > _MAX_SCANS
            held = earlier.held if earlier and reuse else None
            self._observed = self._examine(request, failure.current_stack(self._thread), held)

    def _examine(self, request: Request, stack: failure.Stack, held: Held | None) -> Evidence:
        inventory = Inventory(self._subject)
        state = (
            counters.DeviceCounters() if request.device == HOST else counters.read_device(torch.device(request.device))
        )
        if held is None:
            with torch_private.without_overrides():
                found = inventory.everything(results=failure.local_values(stack))
            held = Held.from_census(found.get(request.device, {}).values(), state.allocated)
        idle = None if state.reserved is None or state.allocated is None else state.reserved - state.allocated
        free = request.free
        if free is None and state.capacity is not None and state.used is not None:
            free = state.capacity - state.used
        return Evidence(failure.locate(request, stack, inventory.layers), held, idle, free)


_observing: weakref.WeakSet[OutOfMemory] = weakref.WeakSet()


@functools.cache  # torch cannot take an observer away, so one serves all runs of the process
def _attach_observer() -> None:
    def on_failure(*details: int) -> None:
        for each in list(_observing):
            each.observe(*details)

    with contextlib.suppress(AttributeError, RuntimeError):
        torch_private.attach_out_of_memory_observer(torch_private.outside_dynamo(on_failure))


def _has_caching_allocator(device: str) -> bool:
    return device.startswith("cuda") and torch.cuda.get_allocator_backend() == "native"

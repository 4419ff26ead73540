"""A profiler session that hears the allocators, and steps aside for anyone else's."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_memviz.capture import torch_private
from lightning_memviz.events import Allocations
from lightning_memviz.records import HOST

MAX_EVENTS = 1_000_000

# The profiler reads the CPU's cycle counter and scales it linearly to wall time. Marks are taken on a clock that
# NTP does not slew either, and scaled in the same way, so they fall in order among its events at almost no cost.
now: Callable[[], int] = (
    partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)
    if hasattr(time, "CLOCK_MONOTONIC_RAW")
    else time.perf_counter_ns
)


class Unheard(Exception):
    """The allocator's events could not be had. The message says why."""


class Unsupported(Unheard):
    """They will not be had later in this run either."""


class Clock:
    """Converts ``now()`` to the profiler's time."""

    def __init__(self) -> None:
        self._own, self._wall = _both_clocks()
        self._scale = 1.0

    def calibrate(self) -> None:
        own, wall = _both_clocks()
        self._scale = (wall - self._wall) / max(own - self._own, 1)

    def __call__(self, own: int) -> int:
        return self._wall + int((own - self._own) * self._scale)


def _both_clocks() -> tuple[int, int]:
    before, wall, after = min(((now(), time.time_ns(), now()) for _ in range(5)), key=lambda trio: trio[2] - trio[0])
    return (before + after) // 2, wall


class Session:
    """Runs from construction until ``stop``.

    ``record_function`` labels are heard only where a strategy needs them. They cost time, and one that is open
    while another profiler takes over ends by writing to freed memory.

    Raises:
        Unheard: If another profiler is in use, or torch's has changed.
    """

    running: "Session | None" = None

    def __init__(self, *, labels: bool, operators: bool) -> None:
        self._labels, self._operators = labels, operators
        self._thread = threading.get_ident()
        self._results: list[Any] = []
        self._lost: Unheard | None = None
        self._paused = False
        self._log_level = 0
        try:
            self.is_recording = torch_private.profiler_probe()
            self.sequence_nr = torch_private.sequence_probe()
            if (
                Session.running
                or self.is_recording()
                or torch_private.python_profiler_is_recording()
                or torch_private.scheduled_profiler_is_waiting()
            ):
                raise Unheard("another profiler was in use, and torch allows one at a time")
            self._start()
        except (AttributeError, TypeError, RuntimeError) as error:
            raise _unsupported(error) from error

    def stop(self) -> None:
        if Session.running is not self:
            return
        Session.running = None
        try:
            if self.is_recording() and not torch_private.python_profiler_is_recording():
                self._results.append(torch_private.stop_profiler())
            else:
                self._lost = Unheard("another profiler was started in mid-batch, and took over")
        except (TypeError, RuntimeError) as error:
            self._lost = _unsupported(error)
        finally:
            torch_private.cpp_log_level().value = self._log_level

    def events(self, device: torch.device) -> tuple[dict[str, Allocations], list[torch_private.Range]]:
        """What was heard, once stopped."""
        if self._lost:
            raise self._lost
        devices: dict[str, Allocations] = {}
        ranges: list[torch_private.Range] = []
        host_only = device.type == HOST and not torch.cuda.is_initialized() and not torch.xpu.is_initialized()
        named = self._labels or self._operators
        try:
            for result in self._results:
                if not torch_private.read_events(
                    result, devices, ranges, host_only=host_only, named=named, limit=MAX_EVENTS
                ):
                    raise Unsupported(f"a batch passed the limit of {MAX_EVENTS:,} events, so tracing has stopped")
        except (AttributeError, TypeError) as error:
            raise _unsupported(error) from error
        return devices, ranges

    def _start(self) -> None:
        torch_private.start_profiler(labels=self._labels, operators=self._operators)
        Session.running = self
        # torch warns of frees of host blocks older than the session, which the census covers, and on stopping that
        # Kineto kept no copy of the events.
        level = torch_private.cpp_log_level()
        self._log_level = level.value
        if level.value == 1:
            level.value = 2

    def pause(self) -> None:
        if self._thread == threading.get_ident():
            self.stop()
            self._paused = self._lost is None

    def resume(self) -> None:
        if self._paused and self._labels:
            self._lost = Unheard("the process forked in mid-batch")
        elif self._paused:
            self._start()
        self._paused = False


def _unsupported(error: Exception) -> Unsupported:
    return Unsupported(
        f"the profiler of torch {torch.__version__} did not work as expected ({error!r}); "
        f"torch {torch_private.SUPPORTED} are supported"
    )


_forking: list[Session] = []


def _before_fork() -> None:
    """A DataLoader worker would inherit the session, and record for as long as it lives."""
    if session := Session.running:
        _forking.append(session)
        session.pause()


def _after_fork() -> None:
    while _forking:
        _forking.pop().resume()


@atexit.register
def _before_exit() -> None:
    """torch ends in a segmentation fault if the interpreter exits with a session running."""
    if Session.running:
        Session.running.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forking.clear)

"""The CPU's event source: a session of torch's profiler, which gives way to anyone else's."""

import atexit
import os
import threading
from typing import Any

from typing_extensions import override

from lightning_memviz.capture.clock import Clock
from lightning_memviz.capture.sources.base import EventSource, NotRecorded, private_api, too_many_events
from lightning_memviz.capture.torch_private.profiler import (
    cpp_log_level,
    profiler_is_recording,
    python_profiler_is_recording,
    read_host_events,
    scheduled_profiler_is_waiting,
    start_profiler,
    stop_profiler,
)
from lightning_memviz.model.events import MAX_EVENTS, DeviceEvents
from lightning_memviz.model.labels import HOST


class CpuProfiler(EventSource):
    running: "CpuProfiler | None" = None

    def __init__(self) -> None:
        self.clock = Clock()
        self._thread = threading.get_ident()
        self._results: list[Any] = []
        self._lost: NotRecorded | None = None
        self._paused = False
        self._log_level = 0

    @override
    def start(self) -> None:
        with private_api():
            if (
                CpuProfiler.running
                or profiler_is_recording()
                or python_profiler_is_recording()
                or scheduled_profiler_is_waiting()
            ):
                raise NotRecorded("another profiler was in use, and torch allows one at a time")
            start_profiler()
        CpuProfiler.running = self
        # torch warns of frees of blocks that are older than the session, which the tensor scan covers. When the
        # session stops, it also warns that Kineto kept no copy of the events.
        level = cpp_log_level()
        self._log_level = level.value
        if level.value == 1:
            level.value = 2

    @override
    def stop(self) -> None:
        if CpuProfiler.running is not self:
            return
        CpuProfiler.running = None
        self.clock.calibrate()
        try:
            with private_api():
                if not profiler_is_recording() or python_profiler_is_recording():
                    raise NotRecorded("another profiler was started in mid-batch, and took over")
                self._results.append(stop_profiler())
        except NotRecorded as reason:
            self._lost = reason.with_traceback(None)
        finally:
            cpp_log_level().value = self._log_level

    @override
    def read(self) -> dict[str, DeviceEvents]:
        self.stop()
        if self._lost:
            raise self._lost
        events = DeviceEvents()
        with private_api():
            for result in self._results:
                read_host_events(result, events)
        if len(events.events) > MAX_EVENTS:
            raise too_many_events()
        return {HOST: events}

    def pause(self) -> None:
        if self._thread == threading.get_ident():
            self.stop()
            self._paused = self._lost is None

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            try:
                self.start()
            except NotRecorded as reason:
                self._lost = reason.with_traceback(None)


_forking: list[CpuProfiler] = []


def _before_fork() -> None:
    """A DataLoader worker would inherit the session, and record for as long as it lives."""
    if session := CpuProfiler.running:
        _forking.append(session)
        session.pause()


def _after_fork() -> None:
    while _forking:
        _forking.pop().resume()


@atexit.register
def _before_exit() -> None:
    """torch ends in a segmentation fault if the interpreter exits with a session running."""
    if CpuProfiler.running:
        CpuProfiler.running.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forking.clear)

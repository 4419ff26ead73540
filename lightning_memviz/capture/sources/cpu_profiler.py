"""The CPU's event source: a session of torch's profiler, which gives way to anyone else's."""

import os
import threading
from types import FrameType

from typing_extensions import override

from lightning_memviz.capture.calls import CallTracer
from lightning_memviz.capture.clock import Clock
from lightning_memviz.capture.sources.base import EventSource, NotRecorded, private_api, require_few_enough
from lightning_memviz.capture.torch_private.profiler import (
    PREPARE_PROFILER,
    cpp_log_level,
    hide_warning_of_stopping,
    profiler_is_recording,
    python_profiler_is_recording,
    read_host_events,
    scheduled_profiler_is_waiting,
    start_profiler,
    stop_profiler,
)
from lightning_memviz.model.events import DeviceEvents
from lightning_memviz.model.labels import HOST


class CpuProfiler(EventSource):
    running: "CpuProfiler | None" = None

    def __init__(self, calls: CallTracer | None = None) -> None:
        if calls:
            calls.follow(PREPARE_PROFILER, self._give_way)
        self.clock = Clock()
        self._thread = threading.get_ident()
        self._recorded = DeviceEvents()
        self._lost: NotRecorded | None = None
        self._paused = False
        self._log_level = cpp_log_level().value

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
            CpuProfiler.running = self  # first, so that `stop` finds the session if Ctrl-C arrives now
            start_profiler()
        # torch warns of frees of blocks that are older than the session, which the tensor scan covers. When the
        # session stops, it also warns that Kineto kept no copy of the events.
        if self._log_level == 1:
            cpp_log_level().value = 2

    @override
    def check(self, expected_events: int) -> None:
        """torch needs far more memory for an event than we do, and cannot count them. So the session starts anew."""
        hide_warning_of_stopping()
        self.stop()
        self._raise_if_lost(expected_events)
        self.start()

    @override
    def stop(self) -> None:
        if CpuProfiler.running is not self:
            return
        try:
            with private_api():
                if not profiler_is_recording() or python_profiler_is_recording():
                    raise _taken_over()
                result = stop_profiler()
                CpuProfiler.running = None
                read_host_events(result, self._recorded)
        except NotRecorded as reason:
            self._lost = type(reason)(str(reason))
        CpuProfiler.running, cpp_log_level().value = None, self._log_level
        self.clock.calibrate()

    @override
    def read(self) -> dict[str, DeviceEvents]:
        self.stop()
        self._raise_if_lost(0)
        return {HOST: self._recorded}

    def _raise_if_lost(self, expected_events: int) -> None:
        if self._lost:
            raise type(self._lost)(str(self._lost))
        require_few_enough(len(self._recorded.events) + expected_events)

    def _give_way(self, frame: FrameType) -> None:
        self.stop()
        self._lost = _taken_over()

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
                self._lost = type(reason)(str(reason))


def _taken_over() -> NotRecorded:
    return NotRecorded("another profiler was started in mid-batch")


_forking: list[CpuProfiler] = []


def _before_fork() -> None:
    """A DataLoader worker would inherit the session, and record for as long as it lives."""
    if session := CpuProfiler.running:
        _forking.append(session)
        session.pause()


def _after_fork() -> None:
    while _forking:
        _forking.pop().resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_forking.clear)

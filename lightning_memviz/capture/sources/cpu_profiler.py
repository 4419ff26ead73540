"""The CPU's event source is a session of torch's profiler, which gives way to anyone else's."""

import functools
import os
import threading
import weakref
from typing import Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.capture.clock import Clock
from lightning_memviz.capture.sources.base import EventSource, NotRecorded, private_api, require_few_enough
from lightning_memviz.capture.torch_private.profiler import (
    OTHER_PROFILERS,
    cpp_log_level,
    hide_warning_of_stopping,
    prepare_kineto,
    profiler_is_recording,
    python_profiler_is_recording,
    read_host_events,
    release_kineto,
    scheduled_profiler_is_waiting,
    start_profiler,
    stop_kinetos_thread,
    stop_profiler,
)
from lightning_memviz.model.events import DeviceEvents
from lightning_memviz.model.gaps import Obstacle, Reason
from lightning_memviz.model.labels import HOST

_SHOWS_WARNINGS = 1  # levels of c10's log
_HIDES_WARNINGS = 2

_starting = threading.Lock()
_of_this_thread = threading.local()


class CpuProfiler(EventSource):
    """This source records the CPU's events in sessions of torch's profiler.

    A session belongs to the thread that started it. torch crashes if that thread ends before the session does.
    """

    running: "CpuProfiler | None" = None

    def __init__(self) -> None:
        self.clock = Clock()
        self._thread = threading.get_ident()
        self._recorded = DeviceEvents()
        self._lost: Reason | None = None
        self._paused = False
        self._has_kineto = False
        self._log_level = cpp_log_level().value
        self._patches: list[patching.Patch] = []

    @override
    def start(self) -> None:
        if threading.current_thread().daemon:
            raise NotRecorded(Obstacle.DAEMON_THREAD)
        with _starting, private_api():
            if CpuProfiler.running or _is_another_in_use():
                raise NotRecorded(Obstacle.OTHER_PROFILER, "another profiler")
            CpuProfiler.running = self  # first, so that `stop` finds the session if Ctrl-C arrives now
            _follow_forks()
            start_profiler()
        self._has_kineto = True
        self._patches = [patching.before(target, self._give_way) for target in OTHER_PROFILERS]
        if not hasattr(_of_this_thread, "end"):
            _of_this_thread.end = _ThreadEnd()
        # torch warns of frees of blocks that are older than the session, which the tensor scan covers. When the
        # session stops, it also warns that Kineto kept no copy of the events.
        if self._log_level == _SHOWS_WARNINGS:
            cpp_log_level().value = _HIDES_WARNINGS

    @override
    def check(self, expected_events: int) -> None:
        """Reads the events so far.

        torch needs far more memory for an event than we do, and cannot count them. So the session starts anew.
        """
        hide_warning_of_stopping()
        self.stop()
        self._raise_if_lost(expected_events)
        self.start()

    @override
    def stop(self) -> None:
        if CpuProfiler.running is not self:
            return
        if threading.get_ident() != self._thread:
            self._lost = Reason(Obstacle.UNFINISHED_THREAD)
            return
        while self._patches:
            self._patches.pop().undo()
        try:
            with private_api():
                result = self._end_session()
                CpuProfiler.running = None
                read_host_events(result, self._recorded)
        except NotRecorded as error:
            self._lost = error.reason
        CpuProfiler.running = None
        cpp_log_level().value = self._log_level
        self.clock.calibrate()

    @override
    def read(self) -> dict[str, DeviceEvents]:
        self.stop()
        self._raise_if_lost(0)
        return {HOST: self._recorded}

    def pause(self) -> None:
        if self._thread == threading.get_ident():
            self.stop()
            self._paused = self._lost is None

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            try:
                self.start()
            except NotRecorded as error:
                self._lost = error.reason

    def _end_session(self) -> Any:
        if not profiler_is_recording():
            raise NotRecorded(Obstacle.PROFILER_IN_MID_BATCH)
        if self._has_kineto:
            return stop_profiler()
        # A profiler on another thread has taken Kineto's trace. Each of the two sessions needs one to end.
        if not python_profiler_is_recording():
            prepare_kineto()
        result = stop_profiler()
        if python_profiler_is_recording():
            prepare_kineto()
        return result

    def _raise_if_lost(self, expected_events: int) -> None:
        if self._lost:
            raise NotRecorded(self._lost.obstacle, self._lost.name)
        require_few_enough(len(self._recorded.events) + expected_events)

    def _give_way(self, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            self.stop()
        elif self._has_kineto:
            self._has_kineto = False
            release_kineto()
        self._lost = Reason(Obstacle.PROFILER_IN_MID_BATCH)


def _is_another_in_use() -> bool:
    return profiler_is_recording() or python_profiler_is_recording() or scheduled_profiler_is_waiting()


class _ThreadEnd:
    """This object stops a thread's session when that thread ends.

    Python frees a thread's local data as the last thing that it does on that thread.
    """

    def __init__(self) -> None:
        finalizer = weakref.finalize(self, _stop_session_of, threading.get_ident())
        finalizer.atexit = False


def _stop_session_of(thread: int) -> None:
    if CpuProfiler.running and thread == threading.get_ident():
        CpuProfiler.running.pause()


@functools.cache
def _follow_forks() -> None:
    """Pauses the session around each fork.

    A DataLoader worker would inherit the session, and record for as long as it lives.
    """
    paused: list[CpuProfiler] = []

    def before_fork() -> None:
        if session := CpuProfiler.running:
            paused.append(session)
            session.pause()
        stop_kinetos_thread()

    def after_fork() -> None:
        while paused:
            paused.pop().resume()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before_fork, after_in_parent=after_fork, after_in_child=paused.clear)

"""Asks the training thread at regular times to check on a long batch. The profiler can be reached only from there."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from lightning_memviz import threads
from lightning_memviz.frames import locals_so_far

INTERVAL_SECONDS = 0.1  # short, so that a long batch is given up before its events take much memory
_PATIENCE_SECONDS = 0.02  # code that calls any Python function has seen the alert by then


class Timer:
    """Until ``stop``, a timer keeps setting ``alert[0]``, which the trace function reads at each call.

    A loop may call no Python function. So if the alert stays set, ``on_line`` becomes the running frame's own trace
    function, and is called at its next line.
    """

    def __init__(self, alert: list[bool], on_line: Callable[..., Any] | None) -> None:
        self._stopped = threading.Event()
        threads.start("memviz-timer", self._run, alert, on_line, threading.get_ident())

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, alert: list[bool], on_line: Callable[..., Any] | None, thread: int) -> None:
        while not self._stopped.wait(INTERVAL_SECONDS):
            alert[0] = True
            if not on_line:
                continue
            if self._stopped.wait(_PATIENCE_SECONDS):
                return
            if alert[0]:
                _trace_next_line(thread, on_line)


def _trace_next_line(thread: int, on_line: Callable[..., Any]) -> None:
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_trace is not None:
        return
    if sys.version_info < (3, 11) and "locals" in frame.f_code.co_names and locals_so_far(frame):
        return  # a traced line would refill a dict that the script has kept
    frame.f_trace = on_line

"""Starts our background threads so that the job does not see them.

Scripts join all of ``threading.enumerate()``, or wait for ``active_count()`` to fall. They must not wait for us.
"""

import _thread
import functools
import threading
from collections.abc import Callable
from typing import Any

from lightning_memviz import patching

KNOWN_THREADS = patching.Target("threading", "_active", "keep our threads out of `threading.enumerate()`")

_own = threading.local()


class _KnownThreads(dict[int, threading.Thread]):
    """Python adds any thread that calls ``current_thread()``, as logging does. Ours get an answer and stay out."""

    def __missing__(self, ident: int) -> threading.Thread:
        if not hasattr(_own, "thread"):
            raise KeyError(ident)
        thread: threading.Thread = _own.thread
        return thread


@functools.cache
def _hide() -> None:
    patching.replace(KNOWN_THREADS, _KnownThreads)


def start(name: str, function: Callable[..., object], *args: Any) -> threading.Event:
    """Runs the function on a daemon thread, and returns an event that is set when it has ended.

    Raises ``RuntimeError`` once Python has begun to exit.
    """
    _hide()
    thread, has_ended = threading.Thread(name=name, daemon=True), threading.Event()

    def run() -> None:
        _own.thread = thread
        try:
            function(*args)
        finally:
            has_ended.set()

    _thread.start_new_thread(run, ())
    return has_ended

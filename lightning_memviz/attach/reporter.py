"""Waits beside the command of `run`, and says why if it ends with nothing measured.

It is no child of the command's, and is in no process group of the job's. So the job neither sees it nor signals it.
"""

import os
import time

import psutil

from lightning_memviz.attach import settings

_POLL_SECONDS = 0.05


def start(notes: str) -> None:
    """Watches the calling process, which is about to become the command."""
    if os.getpid() == 1:  # as a container's entry point, it would inherit every orphan
        return
    command = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            _let_go_of_all_but_stderr()
            _wait(command, notes)
            settings.report(notes)
    finally:
        os._exit(0)


def _let_go_of_all_but_stderr() -> None:
    """The other end of a pipe would wait for us."""
    os.chdir("/")
    os.closerange(0, 2)
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)


def _wait(command: psutil.Process, notes: str) -> None:
    while _is_running(command):
        events = settings.noted(notes)
        if events is None or settings.MEASURED in events:
            return
        time.sleep(_POLL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

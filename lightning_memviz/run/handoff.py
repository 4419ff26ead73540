"""Tells a parent process where its spawned or forked workers put the run. No hook of Lightning's does."""

import contextlib
import os
import tempfile
import uuid
import weakref
from pathlib import Path


class Handoff:
    """Made in the parent, and copied into the workers with the callback."""

    def __init__(self) -> None:
        self._name = f"lightning-memviz-{uuid.uuid4().hex}"
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._name, self._parent)

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self._parent

    def leave(self, folder: str) -> None:
        _file(self._name).write_text(folder, encoding="utf-8")

    def pick_up(self) -> str | None:
        try:
            return _file(self._name).read_text(encoding="utf-8") or None
        except OSError:
            return None

    def clear(self) -> None:
        _remove(self._name, self._parent)


def _file(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove(name: str, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(OSError):
            _file(name).unlink()

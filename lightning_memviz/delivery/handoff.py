"""A handoff tells a parent process where its spawned or forked workers put the run. No hook of Lightning's does."""

import contextlib
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any


class Handoff:
    """A handoff is made in the parent, and is copied into the workers with the callback."""

    def __init__(self) -> None:
        self.name = f"lightning-memviz-{uuid.uuid4().hex}"
        self.parent = os.getpid()
        weakref.finalize(self, _remove, self.name, self.parent)

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "Handoff":
        """Makes a copy from ``vars`` of the original. Only the original removes the file when it is collected."""
        copy = cls.__new__(cls)
        vars(copy).update(state)
        return copy

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self.parent

    def leave(self, folder: str) -> None:
        _file(self.name).write_text(folder, encoding="utf-8")

    def pick_up(self) -> str | None:
        try:
            return _file(self.name).read_text(encoding="utf-8") or None
        except OSError:
            return None

    def clear(self) -> None:
        _remove(self.name, self.parent)


def _file(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove(name: str, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(OSError):
            _file(name).unlink()

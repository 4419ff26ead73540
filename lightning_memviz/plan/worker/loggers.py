"""Replaces each Lightning logger, as it is made, with one that does nothing."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_memviz.plan.worker.trackers import Inert


class _SilentLogger(Inert):
    """It passes for the class that was asked for. Python skips that class's `__init__`, which may start a run."""

    def __init__(self, kind: type, folder: str) -> None:
        paths = dict.fromkeys(("save_dir", "log_dir", "root_dir"), folder)
        vars(self).update(paths, _kind=kind, name="plan", version=0, group_separator="/")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind: type = self._kind
        return kind

    def __bool__(self) -> bool:
        return True

    __iter__: Any = None  # the Trainer takes what it can iterate for a list of loggers


def silence(scratch: Path) -> None:
    folder = scratch / "logs"
    folder.mkdir()
    for package in filter(find_spec, ("lightning.fabric", "lightning_fabric")):
        base = import_module(f"{package}.loggers").Logger
        base.__new__ = lambda kind, *args, **kwargs: _SilentLogger(kind, str(folder))

"""The options are the front ends' arguments, which are checked at construction."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_memviz.model.labels import SANITY_CHECK

DEFAULT_LOG_EVERY_N_STEPS = 50
_STAGES = {
    "fit": ("train", "validate"),
    "train": ("train",),
    "validate": ("validate",),
    "test": ("test",),
    "predict": ("predict",),
}


@dataclass(frozen=True)
class Options:
    dirpath: str | os.PathLike[str] | None
    trace_steps: int
    trace_every_n_steps: int | None
    log_every_n_steps: int | None
    verbose: bool
    stages: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.dirpath is not None and not isinstance(self.dirpath, str | os.PathLike):
            raise TypeError(f"dirpath must be a path or None, got {self.dirpath!r}")
        if self.dirpath == "":
            raise ValueError("dirpath must not be empty: pass None for the default")
        _check_count("trace_steps", self.trace_steps, 0)
        for name in ("trace_every_n_steps", "log_every_n_steps"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name), 1)
        if not isinstance(self.verbose, bool):
            raise TypeError(f"verbose must be True or False, got {self.verbose!r}")
        if self.stages is not None:
            object.__setattr__(self, "stages", _checked_stages(self.stages))

    def measures(self, stage: str) -> bool:
        """Tells whether to measure a batch's stage, or the Trainer's method of that name."""
        if self.stages is None:
            return True
        if stage == SANITY_CHECK:
            stage = "validate"
        wanted: set[str] = set()
        for name in self.stages:
            wanted.update(_STAGES[name])
        return not wanted.isdisjoint(_STAGES[stage])

    @property
    def folder(self) -> str | None:
        if self.dirpath is None:
            return None
        return os.fspath(self.dirpath)

    def as_dict(self) -> dict[str, Any]:
        """Returns the options with built-in types alone."""
        counts = {name: int(value) for name, value in vars(self).items() if "steps" in name and value is not None}
        return {**vars(self), **counts, "dirpath": self.folder}


def _checked_stages(given: object) -> list[str]:
    if not isinstance(given, str | list | tuple | set | frozenset):
        raise TypeError(f"stages must be a name, a list of names or None, got {given!r}")
    stages = [given] if isinstance(given, str) else list(given)
    if not stages or not all(isinstance(each, str) and each in _STAGES for each in stages):
        raise ValueError(f"stages must be one or more of {', '.join(_STAGES)}; got {given!r}")
    return [name for name in _STAGES if name in stages]


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")

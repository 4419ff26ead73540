"""Keeps the script from starting a run in an experiment tracker that it calls directly."""

import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_memviz import patching
from lightning_memviz.inert import Inert

_TRACKERS = {"mlflow", "comet_ml", "neptune", "neptune_scale", "clearml", "aim", "dvclive", "swanlab", "trackio"}
_TRACKERS |= {"litlogger", "litmodels", "tensorboardX", "torch.utils.tensorboard"}
# Scripts read their settings back from `wandb.config`, so this one stays the real library.
WANDB_START = patching.Target("wandb", "init", "keep a plan from starting a run")
WANDB_LOGIN = patching.Target("wandb", "login", "keep a plan from asking for a key")


def disable(scratch: Path) -> None:
    def start_disabled(start: patching.Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.update(mode="disabled", dir=str(scratch))
        return start(*args, **kwargs)

    os.environ.update(WANDB_MODE="disabled", WANDB_DIR=str(scratch), WANDB_ERROR_REPORTING="false")
    patching.wrap(WANDB_START, start_disabled)
    patching.wrap(WANDB_LOGIN, lambda *args, **kwargs: True)
    sys.meta_path.insert(0, _EmptyTrackers())


class _EmptyTrackers(MetaPathFinder, Loader):
    """Those that are installed are imported as modules in which every name is inert."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_part = any(name.startswith(f"{tracker}.") for tracker in _TRACKERS)
        if is_part or (name in _TRACKERS and PathFinder.find_spec(name, path)):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=Inert().__getattr__, __version__="0")

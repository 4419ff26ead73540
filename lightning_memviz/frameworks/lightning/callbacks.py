"""Puts our callback among those of a Trainer that the script has made."""

import dataclasses
import weakref
from typing import Any

from lightning_memviz.callback import MemoryVizCallback
from lightning_memviz.frameworks.lightning.adapter import class_names
from lightning_memviz.inert import do_nothing

# These save, stop the run, or start runs of their own.
_MUTED_IN_A_PLAN = {
    *("Checkpoint", "BasePredictionWriter", "SaveConfigCallback", "EarlyStopping", "Timer", "SpikeDetection"),
    *("BatchSizeFinder", "LearningRateFinder", "ProgressBar", "DeviceStatsMonitor", "ThroughputMonitor"),
}
planned: weakref.WeakKeyDictionary[Any, MemoryVizCallback] = weakref.WeakKeyDictionary()  # by Trainer


def with_our_callback(trainer: Any, options: dict[str, Any]) -> list[Any]:
    """In a real run, one that is there already stays as it is, but takes our folder if it has none."""
    own = [each for each in trainer.callbacks if isinstance(each, MemoryVizCallback)]
    others = [each for each in trainer.callbacks if not isinstance(each, MemoryVizCallback)]
    if trainer in planned:
        for callback in others:
            _mute_if_needed(callback)
        return [planned[trainer], *others]
    if not own:
        return [*others, MemoryVizCallback(**options)]
    first = own[0]
    first._options = dataclasses.replace(first._options, dirpath=first._options.dirpath or options["dirpath"])
    return list(trainer.callbacks)


def _mute_if_needed(callback: Any) -> None:
    kinds = class_names(callback)
    if _MUTED_IN_A_PLAN.isdisjoint(kinds):
        return
    hooks = [name for name in dir(callback) if name.startswith("on_")]
    if "Checkpoint" not in kinds:  # whose setup only chooses the folder
        hooks += ["setup", "teardown"]
    vars(callback).update(dict.fromkeys(hooks, do_nothing), print=print)

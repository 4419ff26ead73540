"""Makes the script's Trainer run for a few steps, and save nothing."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lightning_memviz.attach.lightning import LIGHTNING_PACKAGES
from lightning_memviz.lightning_adapter import class_names
from lightning_memviz.plan.worker.data.largest import MAX_KEPT
from lightning_memviz.plan.worker.data.read_ahead import ReadAhead
from lightning_memviz.plan.worker.ending import Ending
from lightning_memviz.plan.worker.later_calls import fit_follows
from lightning_memviz.plan.worker.steps import EVALUATION_BATCHES, PlanCallback

# They save, stop the run, or start runs of their own.
_MUTED = {"Checkpoint", "BasePredictionWriter", "SaveConfigCallback", "EarlyStopping", "Timer", "SpikeDetection"}
_MUTED |= {"BatchSizeFinder", "LearningRateFinder", "ProgressBar", "DeviceStatsMonitor", "ThroughputMonitor"}


def take_over(scratch: Path, ending: Ending, callback: PlanCallback) -> None:
    def run(package: str, trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In place of Lightning's launcher and its handling of errors, whose hooks may save a checkpoint."""
        stage = trainer.state.fn.value
        _check(trainer, ending)
        _shorten(trainer, ending.data)
        _keep_from_saving(package, trainer, scratch)
        ending.set_world_size(trainer.world_size)
        ending.work_starts(stage)
        callback.is_last_call = stage == "fit" or not fit_follows()
        names = {name for each in trainer.callbacks for name in class_names(each)}
        notes = ending.result.notes
        notes.skipped_batch_size_search = "BatchSizeFinder" in names
        notes.fits_again = stage == "fit" and fit_follows()
        try:
            result = function(*args, **kwargs)
            if callback.is_last_call:
                callback.finish(trainer)
        except BaseException as error:
            callback.fail(error)
        return result

    for package in filter(find_spec, LIGHTNING_PACKAGES):
        call: Any = import_module(f"{package}.trainer.call")
        call._call_and_handle_interrupt = functools.partial(run, package)
        import_module(package).Trainer.save_checkpoint = lambda *args, **kwargs: None


def _check(trainer: Any, ending: Ending) -> None:
    if (root := trainer.strategy.root_device) != torch.device("cuda", 0):
        ending.refuse(f'the script\'s Trainer runs on {root}: a plan needs accelerator="gpu" or "auto"')
    if torch.distributed.is_initialized() and (size := torch.distributed.get_world_size()) != trainer.world_size:
        ending.refuse(
            f"the script started a process group of size {size} for a Trainer of {trainer.world_size} GPUs: "
            f"pass --gpus {trainer.world_size}"
        )


def _shorten(trainer: Any, data: ReadAhead) -> None:
    """The length of training stays as it is, because schedules of the learning rate depend on it."""
    most = EVALUATION_BATCHES + MAX_KEPT
    for stage, name in (("validate", "val"), ("test", "test"), ("predict", "predict")):
        limit = data.limits.setdefault(stage, getattr(trainer, f"limit_{name}_batches"))
        if limit and (isinstance(limit, float) or limit > most):
            setattr(trainer, f"limit_{name}_batches", most)
    data.ends_a_pass = lambda _, batches: (trainer.evaluating or trainer.predicting) and batches >= EVALUATION_BATCHES
    for callback in trainer.callbacks:
        if "WeightAveraging" in class_names(callback):  # it may begin only after many steps
            callback.should_update = lambda step_idx=None, epoch_idx=None: step_idx is not None
    trainer.num_sanity_val_steps = 0
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def _keep_from_saving(package: str, trainer: Any, scratch: Path) -> None:
    trainer._default_root_dir = str(scratch / "root")
    trainer.profiler = import_module(f"{package}.profilers").PassThroughProfiler()


def mute(callbacks: list[Any]) -> None:
    for callback in callbacks:
        if _MUTED & (kinds := class_names(callback)):
            others = () if "Checkpoint" in kinds else ("setup", "teardown")  # its setup only chooses the folder
            hooks = (name for name in dir(callback) if name.startswith("on_") or name in others)
            vars(callback).update(dict.fromkeys(hooks, _do_nothing), print=print)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass

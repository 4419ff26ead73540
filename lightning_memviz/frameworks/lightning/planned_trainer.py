"""Makes the script's Trainer run for a few steps, and save nothing."""

import functools
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from lightning_memviz import patching
from lightning_memviz.frameworks.lightning import callbacks
from lightning_memviz.frameworks.lightning.adapter import class_names
from lightning_memviz.frameworks.lightning.later_calls import fit_follows
from lightning_memviz.frameworks.lightning.planned_callback import PlanCallback
from lightning_memviz.model.notes import NoteKind

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

_LIMITS = {"validate": "limit_val_batches", "test": "limit_test_batches", "predict": "limit_predict_batches"}


def run_trainer(
    run: "PlannedRun", package: str, trainer: Any, function: patching.Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Takes the place of Lightning's launcher and of its handling of errors, whose hooks may save a checkpoint."""
    method = trainer.state.fn.value
    _refuse_if_unplannable(run, trainer)
    _shorten(run, trainer)
    trainer._default_root_dir = str(run.scratch / "root")
    trainer.profiler = import_module(f"{package}.profilers").PassThroughProfiler()
    run.result.world_size = trainer.world_size
    run.emulation.forget_caught_failures()

    callback = callbacks.planned[trainer] = _callback_of(run)
    callback.is_last_call = method == "fit" or not fit_follows()
    _note_what_is_left_out(run, trainer, method, is_last_call=callback.is_last_call)
    try:
        result = patching.pass_on(function, *args, **kwargs)
        if callback.is_last_call:
            callback.finish(trainer)
    except BaseException as error:
        callback.fail(error)
    return result


@functools.cache
def _callback_of(run: "PlannedRun") -> PlanCallback:
    return PlanCallback(run)


def _refuse_if_unplannable(run: "PlannedRun", trainer: Any) -> None:
    device = trainer.strategy.root_device
    if device != torch.device("cuda", 0):
        run.refuse(f'the script\'s Trainer runs on {device}: a plan needs accelerator="gpu" or "auto"')
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() != trainer.world_size:
        run.refuse(
            f"the script started a process group of size {torch.distributed.get_world_size()} for a Trainer of "
            f"{trainer.world_size} GPUs: pass --gpus {trainer.world_size}"
        )


def _note_what_is_left_out(run: "PlannedRun", trainer: Any, method: str, *, is_last_call: bool) -> None:
    if any("BatchSizeFinder" in class_names(each) for each in trainer.callbacks):
        run.note(NoteKind.SKIPPED_TUNER)
    if method == "fit" and fit_follows():
        run.note(NoteKind.FITS_AGAIN)
    if method != "fit" and is_last_call:
        run.note(NoteKind.ONLY_ONE_METHOD, method)


def _shorten(run: "PlannedRun", trainer: Any) -> None:
    """The length of training stays as it is, because schedules of the learning rate depend on it."""
    usual = run.stopping.EVALUATION_BATCHES
    most = usual + run.data.MAX_LARGEST
    for stage, attribute in _LIMITS.items():
        limit = run.data.limits.setdefault(stage, getattr(trainer, attribute))
        if limit and (isinstance(limit, float) or limit > most):
            setattr(trainer, attribute, most)
    run.data.ends_a_pass = lambda stage, batches: (trainer.evaluating or trainer.predicting) and batches >= usual
    for callback in trainer.callbacks:
        if "WeightAveraging" in class_names(callback):  # it may begin only after many steps
            callback.should_update = lambda step_idx=None, epoch_idx=None: step_idx is not None
    trainer.num_sanity_val_steps = 0
    trainer.fit_loop.min_epochs = None
    trainer.fit_loop.epoch_loop.min_steps = None

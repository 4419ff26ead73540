"""Takes a Trainer through the hooks between its later epochs, without their batches.

That is where callbacks and modules unfreeze layers, raise the accumulation or begin to average the weights.
"""

import math
import time
from typing import TYPE_CHECKING, Any

import torch

from lightning_memviz import patching
from lightning_memviz.frameworks.lightning import targets
from lightning_memviz.model.notes import NoteKind
from lightning_memviz.model.units import MIB

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

SECONDS = 10.0  # for all their hooks, which is about as long as the rest of a plan takes
MAX_STOPS = 3  # each costs two steps, so after this many changes the others are planned together
_DEFAULT_EPOCHS = 1000  # Lightning's own, for a run with no end
_START, _END = "on_train_epoch_start", "on_train_epoch_end"
EPOCH = targets("trainer.trainer", "Trainer.current_epoch", "show a later epoch to the hooks in a plan")


class LaterEpochs:
    """The Trainer's own count stays as it is. Only `current_epoch` tells of the later one."""

    def __init__(self, trainer: Any, run: "PlannedRun") -> None:
        self._trainer, self._run = trainer, run
        self._real = trainer.fit_loop.epoch_progress.current
        self.last = _last_epoch(trainer)
        self._skipped = self._stops = 0
        self._seconds = 0.0
        self._is_given_up = bool(run.request.later_epochs_failure)
        if self._is_given_up:
            run.note(NoteKind.FAILED_EPOCH, run.request.later_epochs_failure)
        for target in EPOCH.values():
            patching.replace(target, lambda usual: property(lambda trainer: self._epoch()))

    @property
    def is_over(self) -> bool:
        return self._epoch() >= self.last or self._is_given_up

    def advance(self) -> bool:
        """Goes to the last epoch, or to the first that changes something. Tells whether anything has changed."""
        trainer, started = self._trainer, time.monotonic()
        before = self._state()
        most_accumulation = trainer.accumulate_grad_batches
        self._run.is_in_a_later_epoch = True
        if not _owners(trainer, _START) and not _owners(trainer, _END):
            self._skipped = self.last
        while not self.is_over:
            self._end_epoch()
            self._skipped += 1
            self._start_epoch()
            most_accumulation = max(most_accumulation, trainer.accumulate_grad_batches)
            if not self.is_over and self._seconds + time.monotonic() - started > SECONDS:
                self._is_given_up = True
                self._run.note(NoteKind.SLOW_EPOCHS, number=self._epoch())
            if self._stops < MAX_STOPS and self._state() != before:
                self._stops += 1
                break
        trainer.accumulate_grad_batches = most_accumulation
        self._seconds += time.monotonic() - started
        return self._state() != before

    def _epoch(self) -> int:
        real: int = self._real.processed
        return max(real, min(real + self._skipped, self.last))

    def _start_epoch(self) -> None:
        for owner in _owners(self._trainer, _START):
            self._call(owner, _START)

    def _end_epoch(self) -> None:
        """Such a hook often fails for lack of the batches' results. That does not end the plan."""
        for owner in _owners(self._trainer, _END):
            try:
                with self._run.cut_off():  # this is where scripts publish their weights
                    self._call(owner, _END)
            except Exception:
                if self._run.emulation.has_run_out:
                    raise
                self._run.note(NoteKind.FAILED_HOOK, f"{type(owner).__name__}.{_END}")
        self._trainer.should_stop = False

    def _call(self, owner: Any, hook: str) -> None:
        module = self._trainer.lightning_module
        running, module._current_fx_name = module._current_fx_name, hook  # for `self.log`
        try:
            if owner is module:
                getattr(module, hook)()
            else:
                getattr(owner, hook)(self._trainer, module)
        finally:
            module._current_fx_name = running

    def _state(self) -> object:
        """Returns all that a hook may change, and that bears on memory."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return (
            [parameter.requires_grad for parameter in module.parameters()],
            [layer.training for layer in module.modules()],
            [len(optimizer.param_groups) for optimizer in trainer.optimizers],
            trainer.accumulate_grad_batches > 1,
            self._run.data.settings(),
            torch.cuda.memory_allocated() // MIB,
        )


def _last_epoch(trainer: Any) -> int:
    if trainer.num_training_batches == math.inf and not trainer.max_epochs:
        return 0
    epochs = _DEFAULT_EPOCHS
    if trainer.max_epochs and trainer.max_epochs > 0:
        epochs = trainer.max_epochs
    if trainer.max_steps > 0:
        steps_an_epoch = max(trainer.num_training_batches / trainer.accumulate_grad_batches, 1)
        epochs = min(epochs, math.ceil(trainer.max_steps / steps_an_epoch))
    return int(epochs) - 1


def _owners(trainer: Any, hook: str) -> list[Any]:
    """Returns those that do something in the hook. Our callback, which is the first, is left out."""
    empty = ("Callback", "ModelHooks", "do_nothing")
    owners = []
    for owner in (*trainer.callbacks[1:], trainer.lightning_module):
        defined_in, _, _ = getattr(getattr(owner, hook), "__qualname__", "").partition(".")
        if defined_in not in empty:
            owners.append(owner)
    return owners

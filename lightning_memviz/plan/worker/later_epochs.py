"""Takes a Trainer through the hooks between its later epochs, without their batches.

That is where callbacks and modules unfreeze layers, raise the accumulation or begin to average the weights.
"""

import math
import time
from typing import Any

import torch

from lightning_memviz.model.units import MIB
from lightning_memviz.plan.network import clients
from lightning_memviz.plan.worker.ending import Ending

SECONDS = 10.0  # for all their hooks
MAX_STOPS = 3  # after so many changes, the others are planned together
_START, _END = "on_train_epoch_start", "on_train_epoch_end"


class LaterEpochs:
    """The Trainer's own count stays as it is. Only `current_epoch` tells of the later one."""

    def __init__(self, trainer: Any, ending: Ending) -> None:
        self._trainer, self._ending, self._notes = trainer, ending, ending.result.notes
        self._real = trainer.fit_loop.epoch_progress.current
        self.last = _last_epoch(trainer)
        self._skipped, self._stops, self._seconds = 0, 0, 0.0

    @property
    def is_over(self) -> bool:
        return self._epoch() >= self.last or bool(self._notes.skipped_epochs)

    def advance(self) -> bool:
        """To the last epoch, or to the first that changes something. Tells whether anything has changed."""
        trainer, notes = self._trainer, self._notes
        type(trainer).current_epoch = property(lambda _: self._epoch())
        before, most, started = _state(trainer, self._ending), trainer.accumulate_grad_batches, time.monotonic()
        if not (_owners(trainer, _START) or _owners(trainer, _END)):
            self._skipped, notes.last_epoch = self.last, self.last
        while not self.is_over:
            self._end_epoch()
            self._skipped += 1
            notes.last_epoch = self._epoch()
            self._start_epoch()
            most = max(most, trainer.accumulate_grad_batches)
            if not self.is_over and self._seconds + time.monotonic() - started > SECONDS:
                notes.skipped_epochs = "time"
            if self._stops < MAX_STOPS and _state(trainer, self._ending) != before:
                self._stops += 1
                break
        trainer.accumulate_grad_batches = most
        self._seconds += time.monotonic() - started
        return _state(trainer, self._ending) != before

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
                with clients.cut_off():  # this is where scripts publish their weights
                    self._call(owner, _END)
            except Exception:
                if self._ending.has_run_out:
                    raise
                if (name := f"{type(owner).__name__}.{_END}") not in self._notes.failed_hooks:
                    self._notes.failed_hooks.append(name)
        self._trainer.should_stop = False

    def _call(self, owner: Any, hook: str) -> None:
        module = self._trainer.lightning_module
        running, module._current_fx_name = module._current_fx_name, hook  # for `self.log`
        try:
            getattr(owner, hook)(*(() if owner is module else (self._trainer, module)))
        finally:
            module._current_fx_name = running


def _last_epoch(trainer: Any) -> int:
    """A run with no end counts as one of Lightning's default length."""
    epochs = trainer.max_epochs if (trainer.max_epochs or -1) > 0 else 1000
    if trainer.max_steps > 0:
        steps = max(trainer.num_training_batches / trainer.accumulate_grad_batches, 1)
        epochs = min(epochs, math.ceil(trainer.max_steps / steps))
    return int(epochs) - 1 if trainer.num_training_batches < math.inf or trainer.max_epochs else 0


def _owners(trainer: Any, hook: str) -> list[Any]:
    """Without our callback, which is the first, those that a plan has muted, and those that leave the hook empty."""
    empty = ("Callback", "ModelHooks", "_do_nothing")
    everyone = (*trainer.callbacks[1:], trainer.lightning_module)
    return [
        each for each in everyone if getattr(getattr(each, hook), "__qualname__", "").partition(".")[0] not in empty
    ]


def _state(trainer: Any, ending: Ending) -> object:
    module = trainer.lightning_module
    return (
        [each.requires_grad for each in module.parameters()],
        [each.training for each in module.modules()],
        [len(each.param_groups) for each in trainer.optimizers],
        trainer.accumulate_grad_batches > 1,
        ending.data.settings(),
        torch.cuda.memory_allocated() // MIB,
    )

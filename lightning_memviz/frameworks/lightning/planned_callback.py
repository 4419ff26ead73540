"""The callback of a plan. It measures as usual, and ends the run after the planned batches."""

import sys
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_memviz.callback import MemoryVizCallback
from lightning_memviz.frameworks.lightning import checkpoints, switches
from lightning_memviz.frameworks.lightning.later_epochs import LaterEpochs
from lightning_memviz.model.capture import CounterPeak
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.notes import NoteKind

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

_STEPS_AFTER_A_CHANGE = 2  # weights that were unfrozen get their optimizer's state in the first


class PlanCallback(MemoryVizCallback):
    """It is the first callback, so the user's hooks for the end of the last epoch never run."""

    def __init__(self, run: "PlannedRun") -> None:
        super().__init__(**run.options)
        self._run = run
        self.is_last_call = True
        self._updates: dict[int, int] = {}  # by the id of each optimizer
        self._later: LaterEpochs | None = None
        self._least_steps = run.stopping.STEPS
        self._advance_at = run.stopping.STEPS - 1  # the step before which the later epochs' hooks run
        self._optimizer_states = 0
        self._starts_a_step = True

    def finish(self, trainer: Trainer) -> NoReturn:
        self._keep_capture()
        if trainer.state.fn == "fit" and not self._run.emulation.has_run_out:
            self._gather_a_checkpoint(trainer)
        self._run.end("planned", is_final=trainer.state.fn == "fit")

    def fail(self, error: BaseException) -> NoReturn:
        if self._recorder:
            self._recorder.process_exits(error)
        self._keep_capture()
        self._run.fail(error)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) > 1:
            for optimizer in trainer.optimizers:
                self._updates[id(optimizer)] = 0
                optimizer.register_step_post_hook(self._count_update)
        self._describe_script(trainer, pl_module)
        self._run.training_starts(pl_module)
        most_batches = sys.maxsize
        if trainer.max_steps > 0:
            most_batches = trainer.max_steps * trainer.accumulate_grad_batches
        self._run.data.limits[TRAIN] = int(min(trainer.num_training_batches, most_batches))
        self._run.data.expects_evaluation = trainer.enable_validation
        self._later = LaterEpochs(trainer, self._run)
        if 0 < vars(trainer)["reload_dataloaders_every_n_epochs"] <= self._later.last:
            self._run.note(NoteKind.RELOADS_DATA)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._run.batch_starts(TRAIN)
        if self._starts_a_step and self._run.data.steps >= self._advance_at:
            self._advance_epochs()
        most = self._run.stopping.ACCUMULATED_BATCHES
        trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, most)
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        run, recorder = self._run, self._recorder
        if not recorder or not recorder.is_running:
            run.refuse("the measurement stopped after an error of its own")
        if run.emulation.has_run_out:
            self.finish(trainer)
        self._starts_a_step = recorder.steps > run.data.steps
        run.data.steps = recorder.steps

        least = self._least_steps
        if self._has_new_state(trainer) or (self._later and not self._later.is_over):
            least = run.stopping.MAX_STEPS
        if self._starts_a_step and run.stopping.is_enough(recorder.steps, self._updates.values(), least):
            trainer.should_stop = True  # Lightning validates before it stops
            vars(trainer)["check_val_every_n_epoch"] = 1

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_if_last(trainer)
        super().on_train_epoch_end(trainer, pl_module)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finish(trainer)

    def _before_evaluation_batch(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._run.batch_starts(trainer.state.stage.value)
        self._on_evaluation_batch_start(trainer, *args, **kwargs)

    def _after_evaluation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_if_last(trainer)
        self._on_evaluation_epoch_end(trainer, pl_module)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_evaluation_batch
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _after_evaluation

    def _describe_script(self, trainer: Trainer, module: LightningModule) -> None:
        accumulation, observer = trainer.accumulate_grad_batches, self._run.observer
        self._run.note_accumulation(accumulation)
        if observer:
            observer.handovers.note_start(trainer)
            switches.describe_the_module(observer, module)
            planned = min(accumulation, self._run.stopping.ACCUMULATED_BATCHES)
            observer.updates.training.loss_correction = planned / accumulation

    def _count_update(self, optimizer: Any, *args: Any) -> None:
        self._updates[id(optimizer)] += 1

    def _advance_epochs(self) -> None:
        data = self._run.data
        earlier_settings = data.settings()
        if self._later and not self._later.is_over and self._later.advance():
            self._least_steps = self._advance_at = data.steps + _STEPS_AFTER_A_CHANGE
            data.serve_again(earlier_settings)

    def _has_new_state(self, trainer: Trainer) -> bool:
        """Tells whether the optimizers have made state since the last call."""
        before = self._optimizer_states
        self._optimizer_states = sum(len(getattr(optimizer, "state", ())) for optimizer in trainer.optimizers)
        return self._optimizer_states > before

    def _end_if_last(self, trainer: Trainer) -> None:
        is_last = self.is_last_call
        if trainer.state.fn == "fit":
            is_last = trainer.should_stop
        if is_last:
            self.finish(trainer)

    def _gather_a_checkpoint(self, trainer: Trainer) -> None:
        before = torch.cuda.max_memory_allocated()
        checkpoints.gather(trainer, self._run)
        peak = torch.cuda.max_memory_allocated()
        if self._run.capture and peak > before:
            self._run.capture.counter_peak = CounterPeak(peak, "while a checkpoint was gathered")

    def _keep_capture(self) -> None:
        if self._recorder:
            self._run.capture = self._recorder.job().captures[0]

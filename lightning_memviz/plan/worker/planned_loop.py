"""Plans a loop that has no Lightning Trainer: when to stop it, and a quick way through a long evaluation."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.attach.loop import LoopFollower
from lightning_memviz.capture.torch_private import signs
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.labels import TRAIN, VALIDATE
from lightning_memviz.model.notes import NoteKind
from lightning_memviz.model.units import MIB
from lightning_memviz.plan.protocol import Ending
from lightning_memviz.plan.worker.planned_run import PlannedRun
from lightning_memviz.plan.worker.stopping import Stopping
from lightning_memviz.plan.worker.torch_private import results

EVALUATION_SECONDS = 10.0  # after that its DataLoader ends early, so that a plan stays quick
INFERENCE_SECONDS = 30.0  # that a script with no optimizer may go on, in case it makes one
_GATHERED = MIB  # more growth than this in an evaluation is no mere list of losses


class PlannedLoop(LoopFollower):
    def __init__(self, run: PlannedRun) -> None:
        super().__init__(run.options, run.options["dirpath"])
        self._run = run
        self._updates = Counter[int]()  # by the id of each optimizer
        self._batches_of_step = 0
        self._makers: dict[tuple[int, str], Callable[[], Any]] = {}  # of results, by the model and its arguments
        self._last_stage = ""
        self._began: float | None = None
        self._evaluation_began = 0.0
        self._allocated_early = 0  # in the evaluation
        run.data.ends_a_pass = lambda stage, batches: stage == VALIDATE and self._has_evaluated_enough()

    @override
    def end(self, error: BaseException | None) -> None:
        """The process is ending by itself. If it has not trained, it may be only one step of the command."""
        if self.is_a_fork_of_a_rank:
            return
        self._keep_the_capture(error)
        if error:
            self._run.fail_unless_a_helper(error)
        elif self.finder.has_trained:
            self._run.end(*self._outcome())
        elif self.recorder:
            self._run.leave_a_result(*self._outcome())

    def finish(self) -> NoReturn:
        self._keep_the_capture(None)
        self._run.end(*self._outcome(), is_final=self.finder.has_trained)

    def _keep_the_capture(self, error: BaseException | None) -> None:
        if not self.recorder:
            return
        self.job.failure = error
        if error:
            self.recorder.process_exits(error)
        elif self.finder.is_in_a_batch:
            self.recorder.batch_end(None, None)
        self._run.capture = self.recorder.job().captures[0]
        self._note_what_is_left_out(self._run.capture)

    def _outcome(self) -> tuple[Ending, str]:
        if self.job.device.type != "cuda":
            return "refused", "the script's model is on the CPU: a plan needs it on a GPU"
        return "planned", ""

    @override
    def on_call(self, module: nn.Module, call: FrameType) -> Callable[..., Any] | None:
        if not self.recorder:
            self._run.emulation.forget_caught_failures()
        key = self._key_of_routine_call(module, call)
        if key is None:
            return super().on_call(module, call)
        if key not in self._makers:
            super().on_call(module, call)
            return partial(self._evaluate, module, key)
        # These arguments would need no more memory than they did before.
        self.finder.end_batch()
        self._run.batch_starts(self._last_stage)
        self._finish_if_done(self._last_stage, ends_step=False)
        return lambda *args, **kwargs: self._makers[key]()

    @override
    def on_update(self, optimizer: Optimizer) -> None:
        self._updates[id(optimizer)] += 1
        super().on_update(optimizer)

    @override
    def start_batch(self, stage: str) -> None:
        self._run.batch_starts(stage)
        if stage == TRAIN:
            self._run.training_starts(self.job.model())
        super().start_batch(stage)

    @override
    def end_batch(self, stage: str, *, ends_step: bool) -> None:
        super().end_batch(stage, ends_step=ends_step)
        self._run.data.steps = self.job.steps or 0
        self._last_stage = stage
        if stage == TRAIN:
            self._batches_of_step += 1
            self._run.note_accumulation(self._batches_of_step)
        if self.finder.evaluated == 1:
            self._evaluation_began = time.monotonic()
        if self.finder.evaluated == Stopping.EVALUATION_BATCHES:
            self._allocated_early = torch.cuda.memory_allocated()
        self._finish_if_done(stage, ends_step=ends_step)

    def _finish_if_done(self, stage: str, *, ends_step: bool) -> None:
        self._began = self._began or time.monotonic()
        if not self.job.live_optimizers and time.monotonic() - self._began > INFERENCE_SECONDS:
            self.finish()
        if stage == TRAIN and self._run.emulation.has_run_out:
            self.finish()
        if ends_step and self._has_stepped_enough():
            self.finish()

    def _has_stepped_enough(self) -> bool:
        least = Stopping.STEPS
        if self._batches_of_step > Stopping.ACCUMULATED_BATCHES:
            least -= 1  # a long step has all that a third would show
        self._batches_of_step = 0
        updates = []
        if len(self.job.live_optimizers) > 1 and self._updates:
            updates = [self._updates[key] for key in self.job.live_optimizers]
        return self._run.stopping.is_enough(self.job.steps or 0, updates, least)

    def _note_what_is_left_out(self, capture: Capture) -> None:
        only_trained = all(trace.position.stage == TRAIN for trace in capture.traces)
        if not self.finder.has_trained:
            self._run.note(NoteKind.ONLY_INFERENCE)
        elif only_trained:
            self._run.note(NoteKind.NO_EVALUATION)
        if only_trained and self._run.data.has_an_unread_loader():
            self._run.note(NoteKind.UNREAD_LOADER)

    # ---- Evaluation

    def _key_of_routine_call(self, module: nn.Module, call: FrameType) -> tuple[int, str] | None:
        """Returns all that the memory of a call depends on, once an evaluation is past its first batches."""
        if self.finder.evaluated < Stopping.EVALUATION_BATCHES or torch.is_grad_enabled() or not self.job.knows(module):
            return None
        arguments = results.outline_of(signs.arguments_of(call))
        if not arguments or self.finder.stage_for(module, trains=False) == TRAIN:
            return None
        return id(module), f"{module.training} {torch.is_autocast_enabled()} {arguments}"

    def _evaluate(self, module: nn.Module, key: tuple[int, str], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the model, and notes how to make results like these without it."""
        result = patching.pass_on(signs.plain_call(module), *args, **kwargs)
        if make := results.maker_of(result):
            self._makers[key] = make
        return result

    def _has_evaluated_enough(self) -> bool:
        if self._last_stage != VALIDATE or self.finder.evaluated <= Stopping.EVALUATION_BATCHES:
            return False
        if time.monotonic() - self._evaluation_began <= EVALUATION_SECONDS:
            return False
        if torch.cuda.memory_allocated() > self._allocated_early + _GATHERED:
            self._run.note(NoteKind.CUT_EVALUATION)
        self._evaluation_began = time.monotonic()
        return True

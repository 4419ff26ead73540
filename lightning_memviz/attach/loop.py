"""Tells batches and steps apart in any loop, from its calls of models, its backwards and its updates.

- A batch begins with an outermost call of a model.
- A training batch ends with its step, or when the model that began it is the first to be called after a backward.
- Any other batch ends when one of its models is called again, or when training goes on. If it is traced, it ends with
  its call, because a trace keeps the models alive and slows down what follows.
- A step ends when each optimizer has stepped. One that steps seldom is not waited for a second time.
"""

import contextlib
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_memviz import patching
from lightning_memviz.attach import settings
from lightning_memviz.attach.models import FoundJob, has_parameters
from lightning_memviz.capture.out_of_memory.error import out_of_memory_in, read_message
from lightning_memviz.capture.torch_private import signs
from lightning_memviz.capture.torch_private.autograd import is_in_backward
from lightning_memviz.capture.torch_private.dynamo import (
    hide_from_dynamo,
    hide_patches_from_dynamo,
    never_compiled,
    outside_dynamo,
)
from lightning_memviz.guard import Guard
from lightning_memviz.model.labels import IN_OPTIMIZER, TRAIN

if TYPE_CHECKING:
    from lightning_memviz.runtime.recorder import Recorder

VALIDATE, PREDICT = "validate", "predict"
NEW_OPTIMIZER = patching.Target("torch.optim", "Optimizer.__init__", "find the job's optimizers")
COPIED_OPTIMIZER = patching.Target("torch.optim", "Optimizer.__setstate__", "find optimizers that were unpickled")
SCALER_UPDATE = patching.Target("torch.amp", "GradScaler.update", "count a step whose update was skipped")
GROUP_START = patching.Target(
    "torch.distributed", "init_process_group", "make one report of all ranks", is_optional=True
)
# Launchers tell each process the size of its job in one of these: torchrun, srun, Open MPI and MPICH.
_WORLD_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MAX_TRIAL_CALLS = 8  # a process that makes more before it joins a job is working alone


@dataclass(slots=True)
class _Batch:
    stage: str
    called: list[int]  # the ids of its models, in order
    is_sure: bool = False  # that it is training. A teacher's call may also be that of an evaluation.
    ran_backward: bool = False  # since the last call


@dataclass(slots=True)
class _Step:
    updated: set[int] = field(default_factory=set)  # the ids of the optimizers
    batches: int = 0
    is_over: bool = False  # since an update inside backward, where no trace can end


class LoopFollower:
    """Making one puts it in place for the life of the process."""

    def __init__(self, options: dict[str, Any], folder: str) -> None:
        self._options = options
        self.job = FoundJob(folder)
        self.recorder: Recorder | None = None
        self.evaluated = 0  # batches, since the last of training
        self._batch: _Batch | None = None
        self._step, self._seldom = _Step(), set[int]()
        self._is_trained: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._is_off = self._is_measured = self._has_trained = self._in_engine = False
        self._thread: threading.Thread | None = None  # the one that is followed
        self._lock = threading.RLock()
        self._trial_calls = 0
        self._students: dict[int, weakref.ref[nn.Module]] = {}  # by the id of the teacher that is called before each
        self._guard = Guard(lambda cause: self._turn_off())
        hide_patches_from_dynamo()
        self._calls = signs.ModuleCalls(self._listener(self.on_call, from_another_thread=self._take_over))
        signs.before_each_backward(self._listener(self._on_backward, from_another_thread=self._note_second_trainer))
        after_update = self._listener(self._after_torchs_update)
        self._hook = register_optimizer_step_post_hook(never_compiled(lambda optimizer, *_: after_update(optimizer)))
        for target in (NEW_OPTIMIZER, COPIED_OPTIMIZER):
            _after_method(target, self._listener(self._on_new_optimizer, from_another_thread=lambda: True))
        _after_method(SCALER_UPDATE, self._listener(self._after_scaled_update))
        forget_trial = self._listener(self._forget_trial)
        patching.before(GROUP_START, lambda *args, **kwargs: forget_trial())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def give_way(self, *, is_measured: bool = False) -> None:
        """To a Trainer or a MemoryProfiler. A call of the model before that was only a trial."""
        self._is_measured |= is_measured
        if self.recorder and not self._has_trained and not self._is_off:
            self.recorder.discard()
        elif self.recorder and not self._is_off:
            self.end(None)
        self.recorder = None
        self._turn_off()
        self._hook.remove()

    @property
    def may_go_on_in_another_thread(self) -> bool:
        others = (each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread())
        return self._thread is not threading.current_thread() or (not self._has_trained and any(others))

    def end(self, error: BaseException | None) -> None:
        """The process is ending, by that error if it is known."""
        if not self._is_measured:
            self._guard.run(self._end, error)
        self._turn_off()

    @contextlib.contextmanager
    def update_by_an_engine(self) -> Iterator[None]:
        """Around the update of a framework that wraps torch's optimizers in its own."""
        self._in_engine = True
        if self.recorder and not self._is_off:
            self.recorder.change_phase(IN_OPTIMIZER)
        try:
            yield
        finally:
            self._in_engine = False
        self._listener(self._end_step)()

    # ---- What the script does

    def _take_over(self) -> bool:
        """Another thread calls a model. It is followed from now on if the first has ended, or only made a trial."""
        assert self._thread and self.recorder
        trains = torch.is_grad_enabled() and bool(self.job.live_optimizers)
        was_a_trial = not self._has_trained and not self.recorder.is_tracing
        if not trains or (self._thread.is_alive() and not was_a_trial):
            return False
        self._follow_this_thread()
        return True

    def _note_second_trainer(self) -> bool:
        if self.recorder:
            self.recorder.step_back("several threads train at once")
        return False

    def _follow_this_thread(self) -> None:
        self._thread = threading.current_thread()
        self.job.thread = self._thread.ident

    def _forget_trial(self) -> None:
        """The process is about to join a job, so what it has done alone was only a trial."""
        if self.recorder and not self._has_trained:
            self.recorder.discard()
            self.recorder = self._batch = self._thread = self.job.steps = None
            self.evaluated, self._calls.is_quiet = 0, False

    def on_call(self, module: nn.Module, call: FrameType) -> Callable[..., Any] | None:
        if not self.job.knows(module):
            if not has_parameters(module) or not (self.recorder or self._is_a_rank()):
                return None
            self.job.add(module)
        self.job.note_call(module, signs.arguments_of(call))
        if self._step.is_over:
            self._end_step()
        batch, trains = self._batch, torch.is_grad_enabled() and (self._has_trained or bool(self.job.live_optimizers))
        if batch and self._is_over(batch, id(module), trains):
            self._end_batch()
        if not self._batch:
            self._start_batch(self._stage_for(module, trains), call)
        assert self._batch
        if trains and self._batch.called and not self._batch.is_sure:
            self._students[self._batch.called[0]] = weakref.ref(module)
        self._batch.called.append(id(module))
        self._batch.is_sure |= trains and module.training
        self._batch.ran_backward, self._calls.is_quiet = False, self._batch.is_sure
        return None

    def _on_backward(self) -> None:
        self._make_it_training()
        if self._batch:
            self._batch.ran_backward, self._calls.is_quiet = True, False

    def _on_new_optimizer(self, optimizer: Optimizer) -> None:
        if not self.job.live_optimizers:
            settings.note(settings.OPTIMIZER)
        self.job.live_optimizers[id(optimizer)] = optimizer
        self._is_trained.clear()

    def _after_torchs_update(self, optimizer: Optimizer) -> None:
        if self._in_engine:
            return
        if len(self.job.live_optimizers) > 1 and signs.is_in_another_optimizer():
            self.job.live_optimizers.pop(id(optimizer), None)
            return
        live, step = self.job.live_optimizers, self._step
        if id(optimizer) in step.updated:
            self._seldom = {*live} - step.updated
        step.updated.add(id(optimizer))
        self.on_update(optimizer)
        step.is_over = len(step.updated) + len(self._seldom) >= len(live) and step.updated | self._seldom >= {*live}
        if step.is_over and not is_in_backward():
            self._end_step()

    def _after_scaled_update(self, scaler: Any) -> None:
        """A GradScaler skips an update whose gradients overflowed. That is a step all the same."""
        if scaler.is_enabled() and self._batch and self._batch.ran_backward and not self._step.updated:
            self._end_step()

    # ---- `plan` has its own

    def on_update(self, optimizer: Optimizer) -> None:
        pass

    def on_batch_start(self, stage: str) -> None:
        pass

    def on_batch_end(self, stage: str, batches_of_step: int) -> None:
        """``batches_of_step`` is 0 unless a step has ended."""

    # ---- Batches and steps

    def _is_over(self, batch: _Batch, module: int, trains: bool) -> bool:
        if batch.ran_backward:
            return not self._step.updated and (batch.called[:1] == [module] or not batch.called)
        return not batch.is_sure and (module in batch.called or (trains and batch.stage != TRAIN))

    def _stage_for(self, module: nn.Module, trains: bool) -> str:
        if not self.job.live_optimizers and not self._has_trained:
            return PREDICT
        if trains and (module.training or not self.evaluated):
            return TRAIN
        if id(module) in self._students and (student := self._students[id(module)]()) is not None and student.training:
            return TRAIN
        if module not in self._is_trained:
            self._is_trained[module] = self.job.is_trained(module)
        return VALIDATE if self.evaluated or self._is_trained[module] else TRAIN

    def _start_batch(self, stage: str, call: FrameType | None) -> None:
        self.on_batch_start(stage)
        self._batch = _Batch(stage, [])
        index = self.evaluated if stage != TRAIN else None
        self._started().batch_start(stage, call and signs.arguments_of(call), index, call)
        if call and stage != TRAIN and self._started().is_tracing:
            signs.after_a_traced_call(call, self._listener(self._after_evaluation))

    def _after_evaluation(self, result: Any) -> None:
        if self._batch:
            self._end_batch(result)

    def _make_it_training(self) -> None:
        if not self._batch:  # the model is called inside compiled code, or through no module
            if not self.recorder and not self._is_a_rank():
                return
            if not self.recorder:
                self.job.find_models()
            self._start_batch(TRAIN, None)
        assert self._batch and self.recorder
        if not self._has_trained:
            self._has_trained = True
            settings.leave_children_alone()
        self._batch.stage, self._batch.is_sure = TRAIN, True
        self.recorder.change_stage(TRAIN)

    def _end_step(self) -> None:
        self._make_it_training()
        if self._batch:
            saw_no_call = not self._batch.called
            self.job.steps = (self.job.steps or 0) + 1
            self._end_batch(ends_step=True)
            if saw_no_call:  # so the next forward would be missed too
                self._start_batch(TRAIN, None)

    def _end_batch(self, result: Any = None, *, ends_step: bool = False) -> None:
        batch, self._batch, self._calls.is_quiet = self._batch, None, False
        assert batch and self.recorder
        if batch.stage == TRAIN and not batch.is_sure:
            batch.stage = VALIDATE
            self.recorder.change_stage(VALIDATE)
        self.recorder.batch_end(None, result)
        self.evaluated = 0 if batch.stage == TRAIN else self.evaluated + 1
        self._step.batches += batch.stage == TRAIN
        count = self._step.batches * (ends_step or self.job.steps is None)
        self._step = _Step() if count else self._step
        self.on_batch_end(batch.stage, count)

    # ---- The run

    def _is_a_rank(self) -> bool:
        """A child that only runs a model is none, such as a DataLoader worker or one that has yet to join its job."""
        if torch.utils.data.get_worker_info():
            return False
        if self.job.live_optimizers or _is_distributed():
            return True
        if multiprocessing.parent_process():
            return False
        self._trial_calls += 1
        has_peers = any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZES)
        return not has_peers or self._trial_calls > _MAX_TRIAL_CALLS

    def _started(self) -> "Recorder":
        if not self.recorder:
            from lightning_memviz.runtime.options import Options
            from lightning_memviz.runtime.recorder import Recorder

            settings.note(settings.MEASURED)
            place = (distributed.get_rank(), distributed.get_world_size()) if _is_distributed() else (0, 1)
            self.recorder = Recorder(Options(**self._options), *place)
            self._follow_this_thread()
            self.job.model()  # which finds the device
            self.recorder.start(self.job)
        if self.job.steps is None and self.job.live_optimizers:
            self.job.steps = 0
            self.recorder.epoch_start()
            self.recorder.trace_first_steps_again()
        return self.recorder

    def _end(self, error: BaseException | None) -> None:
        self.job.failure = error
        if not self.recorder and error and (cause := out_of_memory_in(error)):  # as the model was built or moved
            self.job.find_models()
            self.job.model()
            self.job.use(torch.device(read_message(cause, self.job.device).device))
            self._started()
        if self.recorder and (error or self.recorder.has_run_out):
            self.recorder.fail(error)
        elif self.recorder:
            if self._batch and self._batch.called:
                self._end_step() if self._step.is_over else self._end_batch()
            self.recorder.finish()
        self.job.failure = None

    def _listener(
        self, method: Callable[..., Any], from_another_thread: Callable[[], bool] = lambda: False
    ) -> Callable[..., Any]:
        """Guards a method, and lets one thread in at a time. ``from_another_thread`` says whether to hear that."""

        def call_if_heard(*args: Any) -> Any:
            # CUDA's backward has a thread of its own, which works for the one that we follow.
            is_followed = not self._thread or is_in_backward() or self._thread is threading.current_thread()
            if is_followed or from_another_thread():
                return method(*args)
            return None

        def call(*args: Any) -> Any:
            if self._is_off:
                return None
            with self._lock:
                return self._guard.run(call_if_heard, *args)

        return call

    def _in_child(self) -> None:
        """A fork is a new rank only if this process has measured nothing."""
        self._lock = threading.RLock()
        if self.recorder:
            self._is_measured = True
            self._turn_off()

    def _turn_off(self) -> None:
        self._is_off = True
        self._calls.close()


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _after_method(target: patching.Target, listener: Callable[[Any], None]) -> None:
    """The listener gets the object, unless Dynamo is tracing the call."""
    tell = outside_dynamo(listener)

    def call(method: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            tell(self)
        return result

    hide_from_dynamo(call)
    patching.wrap(target, call)

"""This callback is the front end for Lightning."""

import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_memviz import old_pickles
from lightning_memviz.capture.torch_private.dynamo import never_compiled
from lightning_memviz.delivery.handoff import Handoff
from lightning_memviz.delivery.publisher import publish_saved
from lightning_memviz.errors import MemvizError
from lightning_memviz.guard import warn
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import IN_BACKWARD, IN_OPTIMIZER, IN_OTHER, TRAIN
from lightning_memviz.profile import Profile, load
from lightning_memviz.runtime import lightnings_log
from lightning_memviz.runtime.options import Options
from lightning_memviz.runtime.recorder import Recorder

with lightnings_log.kept():
    from lightning.pytorch import Callback, LightningModule, Trainer

    from lightning_memviz.frameworks.lightning.adapter import LightningAdapter

    if TYPE_CHECKING or not find_spec("pytorch_lightning"):
        _Callback = Callback
    else:
        import pytorch_lightning

        class _Callback(Callback, pytorch_lightning.Callback):
            """This base is a callback of both of Lightning's packages, since each accepts only its own class."""


# Lightning gives every callback these two bound methods of the model.
_MODELS_METHODS = ("log", "log_dict")
# By the name of their handoff, which their copies share. Libraries deep-copy a callback, and train with the copy.
_originals: weakref.WeakValueDictionary[str, "MemoryVizCallback"] = weakref.WeakValueDictionary()


class MemoryVizCallback(_Callback):
    """Measures which layers hold the memory peak, on every rank, and names the cause when memory grows or runs out.

    Args:
        dirpath: Where to put the files: any fsspec path. Default: ``<trainer.log_dir>/memviz``. If that holds
            another run, the next free name is taken.
        trace_steps: Trace this run's first N steps, and the first N batches of validation, test and predict.
            0 for none.
        trace_every_n_steps: Also trace one step this often.
        log_every_n_steps: How often to read the counters and log the scalars. Default: the Trainer's.
        verbose: Print the summary, on rank 0.
        stages: Measure only these of "train", "validate", "test" and "predict". "fit" stands for the first two.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range.

    Example::

        callback = MemoryVizCallback()
        Trainer(callbacks=[callback]).fit(model)
        print(callback.profile.tree())
    """

    _recorder_of_a_copy: Recorder | None = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        trace_steps: int = 3,
        trace_every_n_steps: int | None = None,
        log_every_n_steps: int | None = None,
        verbose: bool = True,
        stages: str | Sequence[str] | None = None,
    ) -> None:
        self._options = Options(dirpath, trace_steps, trace_every_n_steps, log_every_n_steps, verbose, stages)
        self._handoff = Handoff()
        self._recorder: Recorder | None = None
        self._owners: tuple[weakref.ref[Trainer], weakref.ref[LightningModule]] | None = None  # of the recorder's run
        _originals[self._handoff.name] = self

    @property
    def dirpath(self) -> str | None:
        """This is the folder in use, once the run has started."""
        if folder := self._workers_folder():
            return folder
        recorder = self._recorder or self._recorder_of_a_copy
        if not recorder:
            return self._options.folder
        return recorder.folder or self._options.folder

    @property
    def profile(self) -> Profile:
        """The profile has what has been measured so far: of all ranks on rank 0, and of its own on any other.

        If only copies of this callback have run, it is the latest of their runs.
        """
        if folder := self._workers_folder():
            try:
                return load(folder)
            except MemvizError:  # the workers ended before they saved anything
                pass
        recorder = self._recorder or self._recorder_of_a_copy
        if not recorder:
            return Profile(Job([Capture.new(0, 1)]))
        return Profile(recorder.job())

    def __getstate__(self) -> dict[str, Any]:
        """Returns only plain values, so that ``torch.load`` needs to be told of no class but this one."""
        left_out = (*_MODELS_METHODS, "_recorder_of_a_copy")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        state.update(_options=self._options.as_dict(), _handoff=dict(vars(self._handoff)), _recorder=None, _owners=None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if type(state["_options"]) is not dict:
            state = old_pickles.callback_state(state)
        vars(self).update(state, _options=Options(**state["_options"]), _handoff=Handoff.restore(state["_handoff"]))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._options.measures(stage):
            return
        adapter = LightningAdapter(trainer)
        ours = [each for each in adapter.callbacks if isinstance(each, MemoryVizCallback)]
        if ours and ours[0] is not self:
            warn("this Trainer has more than one MemoryVizCallback: only the first measures.")
            return
        same_owners = self._has_owners(trainer, pl_module)
        # Testing joins the run of the fit before it. So does a fit after one with no batches, as the Tuner's is.
        if not self._recorder or not same_owners or (stage == "fit" and self._recorder.has_results):
            self._recorder = Recorder(self._options, trainer.global_rank, trainer.world_size)
            self._owners = (weakref.ref(trainer), weakref.ref(pl_module))
            self._handoff.clear()
            original = _originals.get(self._handoff.name, self)
            if original is not self:
                original._recorder_of_a_copy = self._recorder
        self._recorder.start(adapter)
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _at_workers_exit, (self._recorder,), exitpriority=100)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._recorder:
            self._recorder.finish()
        self._let_go_of_model()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._recorder and self._recorder.is_running:
            self._recorder.fail(exception)
            self._let_go_of_model()
        elif folder := self._workers_folder():  # under spawn and fork, Lightning calls this only in the parent
            publish_saved(folder)

    # ---- Training

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell_parent(trainer)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.epoch_start()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._recorder:
            self._recorder.batch_start(TRAIN, batch, batch_idx)

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._recorder and self._recorder.is_tracing:
            _change_phase(self._recorder, IN_BACKWARD)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder and self._recorder.is_tracing:
            _change_phase(self._recorder, IN_OTHER)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recorder and self._recorder.is_tracing:
            _change_phase(self._recorder, IN_OPTIMIZER)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder:
            self._recorder.batch_end(batch, outputs, batch_idx)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.epoch_end_hooks(TRAIN)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.epoch_edge()

    # ---- Validation, test and predict

    def _on_evaluation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell_parent(trainer)
        if self._recorder:
            self._recorder.epoch_edge()

    def _on_evaluation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._recorder and trainer.state.stage:
            self._recorder.batch_start(trainer.state.stage.value, batch, batch_idx)

    def _on_evaluation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._recorder:
            self._recorder.batch_end(batch, outputs, batch_idx)

    def _on_evaluation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder and trainer.state.stage:
            self._recorder.epoch_end_hooks(trainer.state.stage.value)

    def _on_evaluation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.epoch_edge(hooks_may_follow=not trainer.sanity_checking)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _on_evaluation_epoch_end
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    # ---- Helpers

    def _tell_parent(self, trainer: Trainer) -> None:
        """Leaves the folder's name where the parent process finds it, in a spawned or forked worker."""
        if self._recorder and self._handoff.in_worker and trainer.local_rank == 0:
            self._recorder.find_folder(self._handoff.leave)

    def _workers_folder(self) -> str | None:
        if self._handoff.in_worker:
            return None
        return self._handoff.pick_up()

    def _has_owners(self, trainer: Trainer, pl_module: LightningModule) -> bool:
        if not self._owners:
            return False
        last_trainer, last_module = self._owners
        return last_trainer() is trainer and last_module() is pl_module

    def _let_go_of_model(self) -> None:
        """Drops the model's methods, since users keep the callback for its profile."""
        for name in _MODELS_METHODS:
            vars(self).pop(name, None)


@never_compiled  # manual optimization calls its hooks from inside training_step
def _change_phase(recorder: Recorder, phase: int) -> None:
    recorder.change_phase(phase)


def _at_workers_exit(recorder: Recorder) -> None:
    """Takes a run that has not ended by now for a failure.

    Lightning tells a spawned or forked worker of no exception.
    """
    exiting = sys.exc_info()[1]  # SystemExit, with the worker's error as its context; None from Python 3.12.4 on
    if exiting:
        recorder.process_exits(exiting.__context__)
    else:
        recorder.process_exits(None)

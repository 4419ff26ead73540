"""The Lightning front end."""

import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from typing_extensions import override

from lightning_memviz.analysis.job import Job
from lightning_memviz.capture.torch_private import never_compiled
from lightning_memviz.errors import MemvizError
from lightning_memviz.lightning_subject import TrainerSubject
from lightning_memviz.profile import Profile, load
from lightning_memviz.records import IN_BACKWARD, IN_OPTIMIZER, IN_OTHER, TRAIN
from lightning_memviz.run.archive import WRITING, new_capture
from lightning_memviz.run.guard import Guard, warn
from lightning_memviz.run.handoff import Handoff
from lightning_memviz.run.options import Options
from lightning_memviz.run.publisher import publish_saved
from lightning_memviz.run.recorder import Recorder

if TYPE_CHECKING or not find_spec("pytorch_lightning"):
    _Callback = Callback
else:
    import pytorch_lightning

    class _Callback(Callback, pytorch_lightning.Callback):
        """Each package accepts only its own class."""


class MemoryVizCallback(_Callback):
    """Measures which layers hold the memory peak, on every rank, and names the cause when memory grows or runs out.

    Args:
        dirpath: Where to put the files: any fsspec path. Default: ``<trainer.log_dir>/memviz``. If that holds
            another run, the next free name is taken.
        trace_steps: Trace this run's first N steps, and the first N batches of validation, test and predict.
            0 for none.
        trace_every_n_steps: Also trace one step this often.
        log_every_n_steps: How often to read the counters and log the scalars. Default: the Trainer's.
        verbose: Print the summary once, on rank 0.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range.

    Example::

        callback = MemoryVizCallback()
        Trainer(callbacks=[callback]).fit(model)
        print(callback.profile.tree())
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        trace_steps: int = 3,
        trace_every_n_steps: int | None = None,
        log_every_n_steps: int | None = None,
        verbose: bool = True,
    ) -> None:
        self._options = Options(dirpath, trace_steps, trace_every_n_steps, log_every_n_steps, verbose)
        self._handoff = Handoff()
        self._recorder: Recorder | None = None
        self._owners: tuple[weakref.ref[Any], weakref.ref[Any]] | None = None  # the run's Trainer and model

    @property
    def dirpath(self) -> str | None:
        """The folder in use, once the run has started."""
        if folder := self._workers_folder():
            return folder
        if self._recorder and self._recorder.archive.folder:
            return str(self._recorder.archive.folder)
        return None if self._options.dirpath is None else os.fspath(self._options.dirpath)

    @property
    def profile(self) -> Profile:
        """What has been measured so far: of all ranks on rank 0, and of its own on any other."""
        if folder := self._workers_folder():
            try:
                return load(folder)
            except MemvizError:  # the workers ended before they saved anything
                pass
        return Profile(self._recorder.archive.job() if self._recorder else Job([new_capture(0, 1)]))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recorder": None, "_owners": None}

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        first = next((each for each in trainer.callbacks if isinstance(each, MemoryVizCallback)), self)
        if first is not self:
            warn("this Trainer has more than one MemoryVizCallback: only the first measures.")
            return
        recorder = self._recorder
        same = self._owners is not None and self._owners[0]() is trainer and self._owners[1]() is pl_module
        # Testing joins the run of the fit before it. So does a fit after one with no batches, as the Tuner's is.
        if not recorder or not same or (stage == "fit" and (recorder.schedule.batches or recorder.capture.findings)):
            self._recorder = Recorder(self._options, trainer.global_rank, trainer.world_size)
            self._owners = (weakref.ref(trainer), weakref.ref(pl_module))
        assert self._recorder
        self._recorder.guard.run(self._attach, self._recorder, trainer, self._recorder is not recorder)

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(self._join, trainer)

    @override
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Recorder.epoch_start)

    @override
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._tell(Recorder.batch_start, TRAIN, batch, batch_idx)

    @override
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._recorder and self._recorder.tracer:
            _mark(self._recorder, IN_BACKWARD)

    @override
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder and self._recorder.tracer:
            _mark(self._recorder, IN_OTHER)

    @override
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._recorder and self._recorder.tracer:
            _mark(self._recorder, IN_OPTIMIZER)

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tell(Recorder.batch_end, batch, outputs, batch_idx)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Recorder.epoch_edge, TRAIN)

    def _on_evaluation_start(self, trainer: Any, pl_module: Any) -> None:
        self._tell(self._join, trainer)
        self._tell(Recorder.epoch_edge, None)

    def _on_evaluation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Recorder.batch_start, trainer.state.stage.value, batch, batch_idx)

    def _on_evaluation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._tell(Recorder.batch_end, batch, outputs, batch_idx)

    def _on_evaluation_end(self, trainer: Any, pl_module: Any) -> None:
        self._tell(Recorder.epoch_edge, None if trainer.sanity_checking else trainer.state.stage.value)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_evaluation_batch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_evaluation_batch_end
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._tell(Recorder.finish)
        self._let_go_of_model()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._recorder and self._recorder.subject:
            self._tell(Recorder.fail, exception)
            self._let_go_of_model()
        elif folder := self._workers_folder():  # under spawn and fork, only the parent hears of an exception
            with Guard(lambda cause: None).attempt(WRITING):
                publish_saved(folder)

    def _tell(self, action: Callable[..., None], *args: Any) -> None:
        recorder = self._recorder
        if recorder and recorder.subject:
            recorder.guard.run(action, recorder, *args)

    def _attach(self, recorder: Recorder, trainer: Any, is_new: bool) -> None:
        subject = TrainerSubject(trainer)
        recorder.attach(subject, trainer.log_every_n_steps)
        recorder.publisher.loggers, recorder.publisher.logger_step = list(trainer.loggers), subject.logger_step
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _at_workers_exit, (recorder,), exitpriority=100)
        if is_new:
            self._handoff.clear()
            recorder.archive.open(self._options.dirpath, subject.default_folder, trainer.strategy.broadcast)

    def _join(self, recorder: Recorder, trainer: Any) -> None:
        """A barrier of Lightning's has passed since ``setup``, so rank 0 has chosen the folder."""
        recorder.archive.join()
        if self._handoff.in_worker and trainer.local_rank == 0 and recorder.archive.folder:
            with recorder.guard.attempt("tell the parent process where the files are"):
                self._handoff.leave(str(recorder.archive.folder))

    def _let_go_of_model(self) -> None:
        """Lightning gives every callback two of the model's bound methods, and users keep ours for its profile."""
        for name in ("log", "log_dict"):
            vars(self).pop(name, None)

    def _workers_folder(self) -> str | None:
        return None if self._handoff.in_worker else self._handoff.pick_up()


@never_compiled  # manual optimization calls its hooks from inside training_step
def _mark(recorder: Recorder, phase: int) -> None:
    recorder.guard.run(recorder.mark, phase)


def _at_workers_exit(recorder: Recorder) -> None:
    """Lightning tells a spawned or forked worker of no exception. If its run has not ended by now, it has failed."""
    if recorder.subject:
        exiting = sys.exc_info()[1]  # SystemExit, with the worker's error as its context; None from Python 3.12.4 on
        recorder.guard.run(recorder.explain_failure, exiting and exiting.__context__)

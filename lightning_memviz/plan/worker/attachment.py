"""Attaches a plan to a Python process of the command. Any of them may turn out to be the one that trains."""

import contextlib
import faulthandler
import os
import random
import sys
from importlib.abc import MetaPathFinder
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.attach.process import Attachment
from lightning_memviz.frameworks import FRAMEWORKS
from lightning_memviz.inert import do_nothing
from lightning_memviz.plan import ranks
from lightning_memviz.plan.protocol import (
    HEARTBEAT_FILE,
    RUN_FOLDER,
    STACK_FILE,
    Request,
    scratch_folder,
    stack_signal,
)
from lightning_memviz.plan.worker import blame, flags, weights
from lightning_memviz.plan.worker.planned_run import PlannedRun

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_loop import PlannedLoop

OWN_PROFILER = {
    name: patching.Target("lightning_memviz.profiler", f"MemoryProfiler.{name}", "let a plan do the measuring")
    for name in ("__enter__", "__exit__", "step", "point")
}
UNCAUGHT = patching.Target("sys", "excepthook", "show the script's error without a plan's frames")


def attach() -> None:
    """Call this before the script's first line. It imports no torch: the emulation begins once the script does."""
    folder = scratch_folder() / RUN_FOLDER
    if ranks.is_another_rank():
        os._exit(0)
    run = PlannedRun(folder, Request.load(folder))
    ranks.set_torchruns_variables(run.request.gpus, run.request.gpus_a_node)
    if run.request.is_observed:
        flags.collect(run.result.script)
    if run.request.is_eager:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    weights.make_up_what_is_absent()
    for framework in FRAMEWORKS:
        framework.prepare_plan(run)
    PlanAttachment(run).install()

    # So that all runs of one command are alike:
    random.seed(0)
    patching.when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(0))
    if not _was_started_by_multiprocessing():
        _show_the_stack_when_asked(folder)
    sys.meta_path.insert(0, _ImportsAreProgress(folder / HEARTBEAT_FILE))


def _was_started_by_multiprocessing() -> bool:
    """Such a process only serves another one, unless it goes on to use the device."""
    return any(word.startswith("from multiprocessing.") for word in sys.orig_argv)


def _show_the_stack_when_asked(folder: Path) -> None:
    faulthandler.register(stack_signal(), (folder / f"{STACK_FILE}-{os.getpid()}").open("w"))


class _ImportsAreProgress(MetaPathFinder):
    """Finds nothing. It keeps a script whose libraries load slowly from seeming to hang."""

    def __init__(self, heartbeat: Path) -> None:
        self._heartbeat = heartbeat

    def find_spec(self, *args: object, **kwargs: object) -> None:
        self._heartbeat.touch()


class PlanAttachment(Attachment):
    """This is `run`'s attach layer, with a plan's rules for stopping."""

    def __init__(self, run: PlannedRun) -> None:
        super().__init__(run.options, run.options["dirpath"])
        self._run = run
        patching.wrap(OWN_PROFILER["__enter__"], lambda enter, profiler: profiler)
        for name in ("__exit__", "step", "point"):
            patching.wrap(OWN_PROFILER[name], do_nothing)
        patching.wrap(UNCAUGHT, self._end_by)

    @override
    def new_loop(self) -> "PlannedLoop":
        from lightning_memviz.plan.worker.planned_loop import PlannedLoop
        from lightning_memviz.plan.worker.torch_private import settings

        self._run.emulate()
        if _was_started_by_multiprocessing():
            settings.once_cuda_starts(lambda: _show_the_stack_when_asked(self._run.scratch))
        return PlannedLoop(self._run)

    @override
    def cause_of_an_exit(self, status: object) -> BaseException | None:
        return super().cause_of_an_exit(status) or SystemExit(status)

    def _end_by(self, show: patching.Function, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        """The plan does not wait for the script's other threads, as Python's exit would."""
        if not self.loop:
            show(kind, error, trace)
            return
        with contextlib.redirect_stderr(sys.__stderr__):  # torch.distributed's hook buffers it until we return
            blame.show(error)
            self._at_exit()

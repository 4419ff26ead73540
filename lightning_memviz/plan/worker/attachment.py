"""`run`'s attach layer, with a plan's rules for stopping."""

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.attach.process import Attachment
from lightning_memviz.inert import do_nothing
from lightning_memviz.plan.worker.planned_loop import PlannedLoop
from lightning_memviz.plan.worker.planned_run import PlannedRun

OWN_PROFILER = {
    name: patching.Target("lightning_memviz.profiler", f"MemoryProfiler.{name}", "let a plan do the measuring")
    for name in ("__enter__", "__exit__", "step", "point")
}


class PlanAttachment(Attachment):
    loop: PlannedLoop

    def __init__(self, run: PlannedRun) -> None:
        super().__init__(run.options, run.options["dirpath"])
        self._run = run
        patching.wrap(OWN_PROFILER["__enter__"], lambda enter, profiler: profiler)
        for name in ("__exit__", "step", "point"):
            patching.wrap(OWN_PROFILER[name], do_nothing)

    @override
    def new_loop(self) -> PlannedLoop:
        return PlannedLoop(self._run)

    @override
    def watch_the_exit(self) -> None:
        """The worker runs the script itself."""

"""A loop that is written with torch alone. `attach/batch_finder.py` has the rules that follow it."""

import os
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.patching import Function, Target

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

SPAWNS = [Target("torch.multiprocessing", name, "plan rank 0 alone") for name in ("spawn", "start_processes")]


class PlainLoop(Framework):
    name = "torch"

    @override
    def drives_the_loop(self) -> bool:
        return True

    @override
    def prepare_plan(self, run: "PlannedRun") -> None:
        for target in SPAWNS:
            patching.wrap(target, _spawn_here)


def _spawn_here(spawn: Function, fn: Function, args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    if "WORLD_SIZE" not in os.environ:
        os.environ["WORLD_SIZE"] = str(nprocs)
    patching.pass_on(fn, 0, *args)

"""A loop that is written with torch alone. `attach/batch_finder.py` has the rules that follow it."""

import os
import subprocess
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.model.notes import NoteKind
from lightning_memviz.patching import Function, Target

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

SPAWNS = [Target("torch.multiprocessing", name, "plan rank 0 alone") for name in ("spawn", "start_processes")]
TORCHRUN = Target("torch.distributed.launcher.api", "launch_agent", "plan rank 0 alone")


class PlainLoop(Framework):
    name = "torch"

    @override
    def drives_the_loop(self) -> bool:
        return True

    @override
    def prepare_plan(self, run: "PlannedRun") -> None:
        for target in SPAWNS:
            patching.wrap(target, partial(_spawn_here, run))
        patching.wrap(TORCHRUN, partial(_launch_the_first_rank, run))


def _launch_the_first_rank(
    run: "PlannedRun", launch: Function, config: Any, entrypoint: Any, args: list[Any], *_: Any, **__: Any
) -> dict[int, Any]:
    """Takes the place of torchrun's agent, which would wait for the other nodes. Accelerate launches through it too."""
    run.become_the_first_rank(config.max_nodes * config.nproc_per_node, config.nproc_per_node)
    os.environ.update(TORCHELASTIC_RUN_ID=str(config.run_id), TORCHELASTIC_RESTART_COUNT="0")
    if callable(entrypoint):
        return {0: patching.pass_on(entrypoint, *args)}
    arguments = [str(each).replace("${local_rank}", "0") for each in args]
    status = patching.pass_on(subprocess.call, [entrypoint, *arguments])
    if status:
        sys.exit(status)
    return {0: None}


def _spawn_here(
    run: "PlannedRun", spawn: Function, fn: Function, args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any
) -> None:
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(WORLD_SIZE=str(nprocs), LOCAL_WORLD_SIZE=str(nprocs))
        if nprocs == 1 and not run.request.gpus:
            run.note(NoteKind.SPAWNS_ONE_PROCESS)
    patching.pass_on(fn, 0, *args)

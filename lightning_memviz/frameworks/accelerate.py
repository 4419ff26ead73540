"""Hugging Face's Accelerate. Its loop is the script's own."""

import os
import sys
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.frameworks.base import Framework

if TYPE_CHECKING:
    from lightning_memviz.plan.worker.planned_run import PlannedRun

LAUNCH = patching.Target("accelerate.commands.launch", "_validate_launch_command", "find the GPUs that it is asked for")
PORT_CHECK = patching.Target("accelerate.utils.launch", "is_port_in_use", "launch with no connection")


class Accelerate(Framework):
    name = "accelerate"

    @override
    def drives_the_loop(self) -> bool:
        state = sys.modules.get("accelerate.state")
        return state is not None and bool(state.is_initialized())

    @override
    def prepare_plan(self, run: "PlannedRun") -> None:
        patching.before(LAUNCH, _show_enough_gpus)
        patching.wrap(PORT_CHECK, lambda *args, **kwargs: False)

    @override
    def loads_weights_once(self) -> bool:
        is_asked = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("true", "1", "yes")
        return is_asked and self.drives_the_loop() and "transformers" in sys.modules


def _show_enough_gpus(args: Any) -> None:
    """With no configuration file, `accelerate launch --num_processes 8` starts one process if it finds one GPU."""
    if args.num_processes and not os.environ.get("CUDA_VISIBLE_DEVICES"):
        on_one_node = max(args.num_processes // (args.num_machines or 1), 1)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(on_one_node)))

"""DeepSpeed. `capture/strategies/deepspeed.py` names its tensors."""

import sys
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.frameworks.base import Framework
from lightning_memviz.frameworks.switches import advice
from lightning_memviz.inert import Inert
from lightning_memviz.model.code import Code
from lightning_memviz.model.script import Script
from lightning_memviz.patching import Function, Target

if TYPE_CHECKING:
    from lightning_memviz.attach.process import Attachment
    from lightning_memviz.plan.worker.planned_run import PlannedRun

UPDATE = Target("deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step", "count DeepSpeed's steps")
KERNELS = Target("deepspeed.ops.op_builder.builder", "OpBuilder.load", "skip compiling kernels that would do nothing")
SLOTS = Target("deepspeed.launcher.runner", "parse_inclusion_exclusion", "find the GPUs that it is asked for")
_MOST_SLOTS = 16
OVERFLOW_CHECKS = [
    Target(f"deepspeed.runtime.{module}", f"{owner}.has_overflow", "keep made-up gradients from seeming to overflow")
    for module, owner in (
        ("zero.stage_1_and_2", "DeepSpeedZeroOptimizer"),
        ("zero.stage3", "DeepSpeedZeroOptimizer_Stage3"),
        ("utils", "CheckOverflow"),
    )
]


class DeepSpeedEngine(Framework):
    name = "deepspeed"

    @override
    def drives_the_loop(self) -> bool:
        communication = sys.modules.get("deepspeed.comm.comm")
        return communication is not None and vars(communication).get("cdb") is not None

    @override
    def attach(self, process: "Attachment") -> None:
        """The engine takes the steps. It steps torch's optimizer once for each group, or never."""

        def take_model_step(take_step: Function, /, *args: Any, **kwargs: Any) -> Any:
            with process.update_by_an_engine():
                return take_step(*args, **kwargs)

        patching.wrap(UPDATE, take_model_step)

    @override
    def prepare_plan(self, run: "PlannedRun") -> None:
        patching.wrap(KERNELS, lambda *args, **kwargs: Inert())
        for target in OVERFLOW_CHECKS:
            patching.wrap(target, lambda *args, **kwargs: False)
        patching.before(SLOTS, _give_enough_slots)

    @override
    def free_gradients(self, script: Script) -> Code:
        return []  # the engine does that

    @override
    def accumulation(self, script: Script, count: int) -> list[Code]:
        return [advice(f"Set gradient_accumulation_steps to {count} in DeepSpeed's configuration.")]

    @override
    def sharding(self, script: Script) -> list[Code]:
        return [advice("Set the stage of zero_optimization to 3 in DeepSpeed's configuration.")]

    @override
    def precision(self, script: Script, precision: str) -> list[Code]:
        kind = "bf16" if precision.startswith("bf16") else "fp16"
        return [advice(f"Enable {kind} in DeepSpeed's configuration.")]


def _give_enough_slots(resource_pool: dict[str, int], inclusion: str, exclusion: str) -> None:
    """`deepspeed --include localhost:4,5` names GPUs that it must find."""
    if inclusion.startswith("localhost:"):
        resource_pool["localhost"] = _MOST_SLOTS

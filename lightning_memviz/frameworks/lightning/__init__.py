"""Lightning's Trainer, in both of its packages. It is measured by our callback, for which `adapter.py` reads it."""

from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_memviz import patching
from lightning_memviz.frameworks.base import is_running
from lightning_memviz.frameworks.fabric import PlannedDevices
from lightning_memviz.frameworks.lightning.switches import TrainerSwitches
from lightning_memviz.frameworks.strategies import strategy_targets
from lightning_memviz.inert import do_nothing
from lightning_memviz.model.script import TRAINER
from lightning_memviz.patching import Function, Target

if TYPE_CHECKING:
    from lightning_memviz.attach.process import Attachment
    from lightning_memviz.plan.worker.observing import Observer
    from lightning_memviz.plan.worker.planned_run import PlannedRun

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def targets(module: str, name: str, purpose: str) -> dict[str, Target]:
    """Declares the target in each of the two packages."""
    return {package: Target(f"{package}.{module}", name, purpose) for package in PACKAGES}


_CALLBACKS = "trainer.connectors.callback_connector"
NEW_TRAINER = targets(_CALLBACKS, "_CallbackConnector.on_trainer_init", "leave the measuring to the Trainer's callback")
RUN_START = targets(_CALLBACKS, "_CallbackConnector._attach_model_callbacks", "add our callback to the Trainer")
RUN = targets("trainer.call", "_call_and_handle_interrupt", "shorten a planned run, and keep it from saving")
SAVE = targets("trainer.trainer", "Trainer.save_checkpoint", "keep a plan from saving")
DEVICES = [
    PlannedDevices(package, "trainer.connectors.accelerator_connector", "_AcceleratorConnector") for package in PACKAGES
]


class Lightning(TrainerSwitches):
    name = "lightning"
    strategies = tuple(map(strategy_targets, PACKAGES))

    @override
    def drives_the_loop(self) -> bool:
        return is_running(*(f"{package}.trainer.trainer" for package in PACKAGES))

    @override
    def attach(self, process: "Attachment") -> None:
        for package in PACKAGES:
            patching.before(NEW_TRAINER[package], lambda *args, **kwargs: process.expect_a_trainer())
            patching.after(RUN_START[package], partial(_add_our_callback, process))

    @override
    def prepare_plan(self, run: "PlannedRun") -> None:
        for package in PACKAGES:
            patching.wrap(RUN[package], partial(_run_planned, run, package))
            patching.wrap(SAVE[package], do_nothing)
        for devices in DEVICES:
            devices.apply(run.visible_gpus)

    @override
    def observe(self, observer: "Observer") -> None:
        super().observe(observer)
        for package in PACKAGES:
            patching.before(NEW_TRAINER[package], partial(_note_trainer, observer, package))


def _note_trainer(observer: "Observer", package: str, connector: Any, *args: Any, **kwargs: Any) -> None:
    observer.script.package = package
    observer.handovers.note_call(TRAINER, connector.trainer)


def _add_our_callback(process: "Attachment", connector: Any, *args: Any, **kwargs: Any) -> None:
    """Only now are the model's own callbacks known. Under spawn, this is in the rank's process."""
    from lightning_memviz.frameworks.lightning.callbacks import with_our_callback

    process.leave_to_the_script()
    trainer = connector.trainer
    trainer.callbacks = connector._reorder_callbacks(with_our_callback(trainer, process.options))


def _run_planned(run: "PlannedRun", package: str, usual: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from lightning_memviz.frameworks.lightning.planned_trainer import run_trainer

    return run_trainer(run, package, trainer, *args, **kwargs)

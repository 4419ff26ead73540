"""A Lightning Trainer gets our callback."""

import dataclasses
from typing import TYPE_CHECKING, Any

from lightning_memviz import patching
from lightning_memviz.attach import settings

if TYPE_CHECKING:
    from lightning_memviz.attach.process import Attachment

LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CONNECTORS = [f"{package}.trainer.connectors.callback_connector" for package in LIGHTNING_PACKAGES]
NEW_TRAINER = [
    patching.Target(module, "_CallbackConnector.on_trainer_init", "leave the measuring to the Trainer's callback")
    for module in _CONNECTORS
]
RUN_START = [
    patching.Target(module, "_CallbackConnector._attach_model_callbacks", "add our callback to the Trainer")
    for module in _CONNECTORS
]


def attach(attachment: "Attachment") -> None:
    def on_new_trainer(*args: Any, **kwargs: Any) -> None:
        settings.note(settings.TRAINER)
        if attachment.loop:
            attachment.loop.give_way()

    def add_our_callback(connector: Any, *args: Any, **kwargs: Any) -> None:
        """Only now are the model's own callbacks known. Under spawn, this is in the rank's process."""
        settings.note(settings.MEASURED)
        settings.leave_children_alone()
        if attachment.loop:
            attachment.loop.give_way(is_measured=True)
        trainer = connector.trainer
        trainer.callbacks = connector._reorder_callbacks(attachment.callbacks_for(trainer.callbacks))

    for target in NEW_TRAINER:
        patching.before(target, on_new_trainer)
    for target in RUN_START:
        patching.after(target, add_our_callback)


def with_our_callback(callbacks: list[Any], options: dict[str, Any]) -> list[Any]:
    """One that is there already stays as it is, but it takes our folder if it has none."""
    from lightning_memviz.callback import MemoryVizCallback

    if not (ours := next((each for each in callbacks if isinstance(each, MemoryVizCallback)), None)):
        return [*callbacks, MemoryVizCallback(**options)]
    ours._options = dataclasses.replace(ours._options, dirpath=ours._options.dirpath or options["dirpath"])
    return callbacks

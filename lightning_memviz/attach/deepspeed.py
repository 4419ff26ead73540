"""DeepSpeed's engine takes the steps. It steps torch's optimizer once for each group, or never."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_memviz import patching

if TYPE_CHECKING:
    from lightning_memviz.attach.process import Attachment

UPDATE = patching.Target("deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step", "count DeepSpeed's steps")


def attach(attachment: "Attachment") -> None:
    def take_model_step(take_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not attachment.loop:
            return take_step(*args, **kwargs)
        with attachment.loop.update_by_an_engine():
            return take_step(*args, **kwargs)

    patching.wrap(UPDATE, take_model_step)

"""Tells whether an optimizer has really updated the weights, which a count of steps does not show."""

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.torch_private.tensors import version_of

_SAMPLED_PARAMETERS = 16  # of each group, so that the cost does not grow with the model


def weights_version(adapter: TrainingAdapter) -> int:
    """Returns a number that rises when the weights are changed in place. It reads a few parameters of each group."""
    version = 0
    for optimizer in adapter.optimizers():
        for group in optimizer.param_groups:
            parameters = group["params"]
            step = len(parameters) // _SAMPLED_PARAMETERS + 1
            version += sum(version_of(each) for each in parameters[::step])
    return version


class UpdateCheck:
    def __init__(self) -> None:
        self._first_version: int | None = None

    def before_step(self, adapter: TrainingAdapter) -> None:
        if self._first_version is None and adapter.optimizers():
            self._first_version = weights_version(adapter)

    def has_happened(self, adapter: TrainingAdapter) -> bool:
        optimizers = adapter.optimizers()
        if not optimizers:  # there is no update to wait for
            return True
        if any(getattr(optimizer, "state", None) for optimizer in optimizers):
            return True
        return weights_version(adapter) != self._first_version

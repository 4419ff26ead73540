"""Tells whether an optimizer has really updated the weights, which a count of steps does not show."""

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.torch_private.tensors import version_of

_SAMPLED_PARAMETERS = 16


def weights_version(adapter: TrainingAdapter) -> int:
    """A number that rises when the weights are changed in place. It is taken from a few parameters of each group."""
    groups = (group["params"] for optimizer in adapter.optimizers() for group in optimizer.param_groups)
    return sum(version_of(each) for group in groups for each in group[:: len(group) // _SAMPLED_PARAMETERS + 1])


class UpdateCheck:
    def __init__(self) -> None:
        self._first_version: int | None = None

    def before_step(self, adapter: TrainingAdapter) -> None:
        if self._first_version is None and adapter.optimizers():
            self._first_version = weights_version(adapter)

    def has_happened(self, adapter: TrainingAdapter) -> bool:
        """True also where there is no optimizer to wait for."""
        optimizers = adapter.optimizers()
        has_state = any(getattr(optimizer, "state", None) for optimizer in optimizers)
        return not optimizers or has_state or weights_version(adapter) != self._first_version

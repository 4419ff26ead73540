"""What is being measured, as a front end presents it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer


class Root(NamedTuple):
    """An object outside the model that may hold tensors."""

    name: str
    value: Any
    framework: bool = False  # data loaders and loops: they fill up within an epoch, and may map files
    variable: bool = False  # of the user's loop: what it holds when a step ends may be that step's result


class Subject(ABC):
    hook_optimizers = True  # False where the front end itself says when the optimizer runs
    inputs_from_calls = False  # True where the front end never sees the batch

    @property
    @abstractmethod
    def name(self) -> str:
        """The model's class, which begins the paths of its attributes."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """This rank's own. No other is ever asked anything."""

    @abstractmethod
    def model(self) -> nn.Module:
        """With its wrappers."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def roots(self) -> list[Root]: ...

    def progress(self) -> tuple[int | None, int | None]:
        """The epoch and the framework's own count of steps."""
        return None, None

    def is_last_of_step(self) -> bool | None:
        """Whether the batch that is about to run ends a step, or None if that cannot be known."""
        return True

    def update_mark(self) -> int | None:
        """A number that changes with each update. None where there is no optimizer to observe."""
        return None

    def barren(self) -> list[Any]:
        """Objects that are not worth searching."""
        return []

    def reset_each_epoch(self) -> list[Any]:
        """Objects that the framework empties by itself."""
        return []

    def rival_profiler(self) -> str | None:
        """A profiler that is set to run, whether or not it is recording just now."""
        return None

    def strategy(self) -> str:
        return ""

    def unknown_strategy(self) -> bool:
        return False

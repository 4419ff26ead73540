"""A recipe says how to compute the content of a storage. It refers to no storage whose content is deferred too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage


class View(NamedTuple):
    """A view is the way in which a tensor looks at its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


@dataclass(frozen=True, eq=False)
class Input:
    """An input stands for a deferred tensor, as that was at the time of a step."""

    recipe: "Recipe"
    view: View


@dataclass(frozen=True, eq=False)
class Step:
    """A step is one call of an operator. One that works in place gets the target in front of ``args``."""

    function: Callable[..., Any]
    target: View
    args: Any
    kwargs: dict[str, Any]
    is_in_place: bool


@dataclass(frozen=True, eq=False)
class Recipe:
    """The steps start from a storage of zeros. ``depth`` is the length of the longest chain of recipes within."""

    size: int
    steps: tuple[Step, ...] = ()
    depth: int = 0

    def fill(self, storage: UntypedStorage, made: dict["Recipe", UntypedStorage]) -> None:
        """``made`` keeps the inputs, since several steps may share one."""

        def real(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [real(each) for each in value]
            if not isinstance(value, Input):
                return value
            if value.recipe not in made:
                made[value.recipe] = torch.zeros(value.recipe.size, dtype=torch.uint8, device="cpu").untyped_storage()
                value.recipe.fill(made[value.recipe], made)
            return value.view.on(made[value.recipe])

        for step in self.steps:
            target, kwargs = step.target.on(storage), dict(step.kwargs)
            if "generator" in kwargs:
                kwargs["generator"] = torch.Generator().manual_seed(kwargs["generator"])
            if step.is_in_place:
                step.function(target, *real(step.args), **kwargs)
            else:
                target.copy_(step.function(*real(step.args), **kwargs))

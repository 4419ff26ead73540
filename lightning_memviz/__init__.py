"""Which layers hold the memory peak of a PyTorch training job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_memviz import old_pickles

if TYPE_CHECKING:
    from lightning_memviz.callback import MemoryVizCallback
    from lightning_memviz.errors import MemvizError
    from lightning_memviz.model.tree import MemoryTree
    from lightning_memviz.profile import Profile, compare, forecast, load
    from lightning_memviz.profiler import MemoryProfiler

__version__ = "0.4.0"
__all__ = ["MemoryProfiler", "MemoryTree", "MemoryVizCallback", "MemvizError", "Profile", "compare", "forecast", "load"]

old_pickles.register()

# Each name is imported on first use, so that reading a saved run does not import torch.
_HOMES = {
    "MemoryProfiler": "profiler",
    "MemoryTree": "model.tree",
    "MemoryVizCallback": "callback",
    "MemvizError": "errors",
    "Profile": "profile",
    "compare": "profile",
    "forecast": "profile",
    "load": "profile",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

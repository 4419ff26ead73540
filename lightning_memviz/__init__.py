"""Which layers hold the memory peak of a PyTorch training job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_memviz.callback import MemoryVizCallback
    from lightning_memviz.errors import MemvizError
    from lightning_memviz.profile import Profile, compare, forecast, load
    from lightning_memviz.profiler import MemoryProfiler
    from lightning_memviz.tree import MemoryTree

__version__ = "0.1.0"
__all__ = ["MemoryProfiler", "MemoryTree", "MemoryVizCallback", "MemvizError", "Profile", "compare", "forecast", "load"]

# Each name is imported on first use: reports get read on machines that have no torch.
_HOMES = {
    "MemoryProfiler": "profiler",
    "MemoryTree": "tree",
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

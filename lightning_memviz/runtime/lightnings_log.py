"""Lightning's two packages share one log, and the one that is imported last takes it over."""

import contextlib
import sys
from collections.abc import Iterator

from lightning_memviz import patching

_MODULE = "lightning_utilities.core.rank_zero"
_SHARED = [
    patching.Target(_MODULE, name, "leave Lightning's messages where the job has them")
    for name in ("log", "rank_zero_deprecation_category")
]


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """If the job has imported one of the packages, the log stays with that one."""
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        yield
        return
    before = {target: getattr(sys.modules.get(_MODULE), target.name, None) for target in _SHARED}
    yield
    for target, value in before.items():
        _put_back(target, value)


def _put_back(target: patching.Target, value: object) -> None:
    if value is not None:
        patching.replace(target, lambda taken_over: value)

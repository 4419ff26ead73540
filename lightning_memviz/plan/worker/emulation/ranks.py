"""Gives a script the variables that torchrun would give to rank 0."""

import os
from typing import Any

from lightning_memviz import patching

ENVIRONMENT = patching.Target("os", "environ.__class__", "give torchrun's variables to a script that needs them")


def set_torchruns_variables(gpus: int) -> None:
    """With one GPU, a script that asks whether they are there is told no. One that needs them still gets them."""
    values = dict.fromkeys(("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"), "0")
    values |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(gpus))
    values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # nothing listens or connects
    if gpus > 1:
        os.environ.update(values)
        return
    for name in values:
        os.environ.pop(name, None)
    patching.replace(ENVIRONMENT, lambda plain: _with_defaults(plain, values))


def _with_defaults(plain: Any, defaults: dict[str, str]) -> type:
    class WithDefaults(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if name in defaults and name not in self:
                return defaults[name]
            return plain.__getitem__(self, name)

        def __contains__(self, name: str) -> bool:
            return self.encodekey(name) in self._data

        def get(self, name: str, default: Any = None) -> Any:
            if name in self:
                return self[name]
            return default

    return WithDefaults

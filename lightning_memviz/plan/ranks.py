"""Reads the size of the job from a launcher's variables, and gives a script those that torchrun would give."""

import os
from typing import Any

from lightning_memviz import patching

ENVIRONMENT = patching.Target("os", "environ.__class__", "give torchrun's variables to a script that needs them")
MAX_GPUS_A_NODE = 16  # the most that torch is built for
USUAL_GPUS_A_NODE = 8
_RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK")
_SIZES_OF_A_NODE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")  # the second is DeepSpeed's


def is_another_rank() -> bool:
    return any(os.environ.get(name, "").isdecimal() and int(os.environ[name]) for name in ("RANK", "LOCAL_RANK"))


def visible_gpus(asked: int | None) -> int:
    """Returns how many GPUs this process finds. ``asked`` is from `--gpus`."""
    if asked:
        return asked
    listed = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.strip() not in ("", "-1")]
    return max(_launched_on_this_node(), len(listed), 1)


def on_one_node(world_size: int) -> int:
    """Returns the launcher's count of ranks on a node, or else that of a usual node."""
    return min(_launched_on_this_node() or USUAL_GPUS_A_NODE, world_size)


def _launched_on_this_node() -> int:
    for name in _SIZES_OF_A_NODE:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return 0


def torchruns_variables(world_size: int, on_the_node: int) -> dict[str, str]:
    found = dict.fromkeys(_RANKS, "0")
    found |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(on_the_node)}
    found |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # nothing listens or connects
    return found


def set_torchruns_variables(asked: int | None, on_each_node: int | None) -> None:
    """``asked`` is from `--gpus`, and overrides a launcher.

    With one GPU and no launcher, a script that asks whether the variables are there is told no. One that needs them
    still gets them.
    """
    was_launched = "WORLD_SIZE" in os.environ
    if asked and (was_launched or asked > 1):
        on_the_node = on_each_node or asked
        if on_the_node > MAX_GPUS_A_NODE and not asked % USUAL_GPUS_A_NODE:
            on_the_node = USUAL_GPUS_A_NODE
        os.environ.update(torchruns_variables(asked, on_the_node))
    elif not was_launched:
        patching.replace(ENVIRONMENT, lambda plain: _with_defaults(plain, torchruns_variables(1, 1)))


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

        def pop(self, name: str, *default: Any) -> Any:
            if name in self or name not in defaults:
                return plain.pop(self, name, *default)
            if default:
                return default[0]
            return defaults[name]

    return WithDefaults

"""The cards that a plan knows."""

import re
from typing import NamedTuple

from lightning_memviz.errors import MemvizError


class Gpu(NamedTuple):
    name: str
    mib: int  # the total that NVIDIA's driver reports, with ECC on where that is the default
    capability: int  # 90 for compute capability 9.0
    multiprocessors: int


GPUS = (
    Gpu("T4", 15360, 75, 40),
    Gpu("V100-16GB", 16384, 70, 80),
    Gpu("V100-32GB", 32768, 70, 80),
    Gpu("L4", 23034, 89, 58),
    Gpu("A10", 22731, 86, 72),
    Gpu("A10G", 23028, 86, 80),
    Gpu("RTX-3090", 24576, 86, 82),
    Gpu("RTX-4090", 24564, 89, 128),
    Gpu("RTX-5090", 32607, 120, 170),
    Gpu("RTX-A6000", 49140, 86, 84),
    Gpu("A40", 46068, 86, 84),
    Gpu("L40", 46068, 89, 142),
    Gpu("L40S", 46068, 89, 142),
    Gpu("A100-40GB", 40960, 80, 108),
    Gpu("A100-80GB", 81920, 80, 108),
    Gpu("H100", 81559, 90, 132),
    Gpu("H100-NVL", 95830, 90, 132),
    Gpu("H200", 143771, 90, 132),
    Gpu("B200", 183359, 100, 148),
)
_ALIASES = {"a100": "a10040gb", "v100": "v10016gb", "h10080gb": "h100"}  # the smaller card, so that a fit is safe


def find_gpu(name: str) -> Gpu:
    """Case, separators and the maker's words do not matter: `NVIDIA A100-SXM4-80GB` is `a100-80gb`."""
    wanted = _key(name)
    for gpu in GPUS:
        if _key(gpu.name) == _key(_ALIASES.get(wanted, wanted)):
            return gpu
    known = ", ".join(gpu.name for gpu in GPUS)
    raise MemvizError(f"unknown GPU {name!r}. For another card, give the nearest and --memory. Known: {known}")


def _key(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|sxm\d?(?!\d)|pcie|hbm\d?e?|[\s_-]", "", name.lower())

"""This package has every private torch name that we use. When a torch release breaks us, the repair is here."""

from typing import Any, NamedTuple

import torch

SUPPORTED = "2.5 to 2.16"
C: Any = torch._C


class Functions(NamedTuple):
    """This names some Python functions of torch's. A name or a module that this release does not have does no harm."""

    modules: tuple[str, ...]
    names: tuple[str, ...]

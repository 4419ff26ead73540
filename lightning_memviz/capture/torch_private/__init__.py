"""Every private torch name that we use, by topic. When a torch release breaks us, the repair is in this package."""

from typing import Any, NamedTuple

import torch

SUPPORTED = "2.5 to 2.16"
C: Any = torch._C


class Functions(NamedTuple):
    """Python functions of torch's, by name. A name or a module that this release does not have does no harm."""

    modules: tuple[str, ...]
    names: tuple[str, ...]

"""Finds the modules that a server can import for the later runs of a script, without any difference to them."""

import os
import sys

from lightning_memviz.frames import is_installed

# They take seconds to import, and are known to start no thread and to leave the device alone.
_LIBRARIES = ("lightning", "pytorch_lightning", "transformers", "accelerate", "diffusers", "timm", "torchvision")
_READ_AT_IMPORT = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "DIFFUSERS_", "TIMM_", "USE_")  # how variables begin


class SharedImports:
    def __init__(self) -> None:
        self.modules: list[str] = []
        self._settings_at_the_start = _settings()

    def take_stock(self) -> None:
        """Call this as CUDA starts. An import that has not ended by then may be what started it."""
        if _settings() != self._settings_at_the_start:
            return
        found = {name: module for name, module in list(sys.modules.items()) if name.partition(".")[0] in _LIBRARIES}
        specs = [vars(module).get("__spec__") for module in found.values() if module]
        if any(getattr(spec, "_initializing", False) for spec in specs):
            return
        self.modules = [spec.name for spec in specs if spec and spec.name in found and is_installed(spec.origin or "")]


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}

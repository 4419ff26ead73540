"""Lists all that the package can patch in a user's process, and why. `make patches` runs this."""

import importlib
import pkgutil

import lightning_memviz
from lightning_memviz import patching


def declared_targets():
    for module in pkgutil.walk_packages(lightning_memviz.__path__, "lightning_memviz."):
        if not module.name.endswith(("__main__", ".startup", ".tensorboard_tab")):
            importlib.import_module(module.name)
    return sorted(patching.TARGETS.values(), key=str)


if __name__ == "__main__":
    for target in declared_targets():
        print(f"{target}\n    to {target.purpose}")

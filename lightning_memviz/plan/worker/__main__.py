"""Imports what every run needs. Then each fork runs the script, until it has taken the planned steps."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

from lightning_memviz.plan.worker import isolation, server


def main(shared: Path, answers: int) -> None:
    isolation.before_any_import(shared)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an early `is_available` would leave no fork a device
    gc.disable()  # collections would take a sixth of the time of the imports

    from lightning_memviz.plan.worker import script

    import_module("lightning_memviz.frameworks.lightning.planned_trainer")
    gc.freeze()
    scratch = server.fork_for_each_run(answers)
    script.run(scratch)


if __name__ == "__main__":
    del sys.path[0]  # the working folder, which `-m` put there
    main(Path(sys.argv[1]), int(sys.argv[2]))

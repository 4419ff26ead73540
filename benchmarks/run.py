"""`make bench`: every benchmark, or those named, in a scratch folder."""

import contextlib
import importlib
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = [str(ROOT / "tests"), str(ROOT / "examples")]
ALL = ["overhead", "long_run", "unedited", "footprint", "scale", "accuracy", "scans"]
ALL += ["planning", "real_gpu", "plan_speed", "launching", "fixing"]

if __name__ == "__main__":
    sys.path += SHARED
    os.environ.update(
        PYTHONPATH=os.pathsep.join([*SHARED, *filter(None, [os.environ.get("PYTHONPATH")])]),
        LIGHTNING_MEMVIZ_STRICT="1",
        TRANSFORMERS_VERBOSITY="error",
    )
    os.environ.update(KINETO_LOG_LEVEL="6", TORCH_CPP_LOG_LEVEL="ERROR")  # the peers' noise
    import lightning  # noqa: F401 - it sets up its loggers on import

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    names = [name for name in sys.argv[1:] if not name.startswith("-")]
    for name in names or ALL:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            os.chdir(scratch)
            stack.callback(os.chdir, ROOT)
            importlib.import_module(name).main()

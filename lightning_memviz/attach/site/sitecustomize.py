"""`run` and `plan` put this folder on PYTHONPATH. That may reach any Python, with or without the package.

Where the package is installed, `lightning_memviz.pth` has attached already.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    try:
        __import__("lightning_memviz.startup")
    except Exception as error:
        if os.access(os.environ.get("LIGHTNING_MEMVIZ_NOTES", ""), os.W_OK):
            with open(os.environ["LIGHTNING_MEMVIZ_NOTES"], "a") as notes:
                notes.write("unreachable " + sys.executable + ": " + str(error) + "\n")


_start()
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")  # the user's own
except ImportError as _error:
    sys.modules["sitecustomize"] = _ours
    if _error.name != "sitecustomize":
        raise

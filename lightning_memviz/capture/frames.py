"""Reading the variables of Python frames."""

import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def is_installed(file: str) -> bool:
    """Whether code is a library's, as opposed to the user's own."""
    return file.startswith(_INSTALLED)


def users_variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Those of a frame and its module, and of the user's own functions that led to it."""
    for each, _ in traceback.walk_stack(frame):
        if each is frame or not is_installed(each.f_code.co_filename):
            yield from variables(each).items()
    yield from list(frame.f_globals.items())


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables, which leaves the frame holding nothing more than it did."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        snapshot.clear()  # the frame keeps this dict, which would keep every value alive
    return found

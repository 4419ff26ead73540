"""Whose code a Python frame runs, and its variables."""

import ctypes
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
# "<string>" is also the file of the methods that dataclasses make.
_TYPED_IN = ("<stdin>", "<ipython-input", "<python-input", *(["<string>"] if sys.argv[:1] == ["-c"] else []))
_FRAMEWORKS = frozenset(
    {"torch", "functorch", "triton", "deepspeed", "typing_extensions", "lightning_memviz"}
    | {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_frameworks(frame: FrameType) -> bool:
    return package_of(frame) in _FRAMEWORKS


def is_frameworks_module(name: object, *, or_standard: bool = False) -> bool:
    package = name.partition(".")[0] if type(name) is str else ""
    return package in _FRAMEWORKS or (or_standard and package in sys.stdlib_module_names)


def is_frameworks_file(file: str) -> bool:
    return is_installed(file) and not _FRAMEWORKS.isdisjoint(PurePath(file.rpartition("-packages")[2]).parts[:2])


def is_model_code(frame: FrameType) -> bool:
    """Whether it is the user's code, or that of a library such as transformers."""
    file = frame.f_code.co_filename
    if file.startswith("<"):
        return file.startswith(_TYPED_IN)
    is_standard = is_installed(file) and package_of(frame) in sys.stdlib_module_names
    return not (is_standard or is_frameworks(frame) or is_frameworks_file(file))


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
    is_debugged = frame.f_trace is not None and not getattr(frame.f_trace, "__module__", "").startswith(__package__)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_debugged:
        snapshot.clear()  # the frame keeps this dict, which would keep every value alive
        # With the dict empty this changes no variable. It keeps the next traced line from filling the dict again.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found

"""Has the kernel refuse each write that gets around the overlay, such as those of a static program."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_GET_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
GUARDS_MOVES, GUARDS_TRUNCATION = 2, 3  # the versions that added those
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)


def version() -> int:
    """It is 0 without Landlock. Moving between folders came with 2, and a guard on truncating with 3."""
    try:
        return _call(_CREATE_RULESET, None, 0, _GET_VERSION)
    except OSError:
        return 0


@contextlib.contextmanager
def writing_only_in(folders: Iterable[Path]) -> Iterator[Callable[[], None] | None]:
    """Gives a function for a new process to call. That binds it and all its children."""
    if not (known := version()):
        yield None
        return
    of_files = _WRITE_FILE
    if known >= GUARDS_TRUNCATION:
        of_files |= _TRUNCATE
    rights = of_files | _REMOVE_AND_MAKE
    if known >= GUARDS_MOVES:
        rights |= _REFER
    devices = filter(Path.exists, [Path("/proc"), *(Path("/dev", name) for name in _DEVICES)])

    def restrict() -> None:
        ctypes.CDLL(None).prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_long, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)

    with contextlib.ExitStack() as descriptors:
        descriptors.callback(os.close, ruleset := _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
        for path, granted in {**dict.fromkeys(devices, of_files), **dict.fromkeys(folders, rights)}.items():
            descriptors.callback(os.close, opened := os.open(path, os.O_PATH))
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", granted, opened), 0)
        yield restrict

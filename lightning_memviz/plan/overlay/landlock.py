"""Landlock has the kernel refuse each write and signal that gets around the overlay, as a static program's do."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

# These system calls have the same numbers on every architecture.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_GET_VERSION = 1
_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

# These are the bits of the rights.
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0x1FF << 4
_REFER = 1 << 13
_TRUNCATE = 1 << 14

# These versions added the last two rights.
GUARDS_MOVES = 2
GUARDS_TRUNCATION = 3

# From this version on, this bit keeps signals among the processes that are bound.
GUARDS_SIGNALS = 6
_SCOPE_OF_SIGNALS = 1 << 1

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")


def _call(*arguments: int | bytes | None) -> int:
    result = ctypes.CDLL(None, use_errno=True).syscall(*map(_as_word, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock: {os.strerror(number)}")
    return int(result)


def _as_word(argument: int | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return argument


def version() -> int:
    """Returns Landlock's version, or 0 without it.

    Moving between folders came with 2, and a guard on truncating with 3.
    """
    try:
        return _call(_CREATE_RULESET, None, 0, _GET_VERSION)
    except OSError:
        return 0


@contextlib.contextmanager
def writing_only_in(folders: Iterable[Path]) -> Iterator[Callable[[], None] | None]:
    """Gives a function for a new process to call. That binds it and all its children."""
    known = version()
    if not known:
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
        attributes = struct.pack("=Q", rights)
        if known >= GUARDS_SIGNALS:
            attributes = struct.pack("=QQQ", rights, 0, _SCOPE_OF_SIGNALS)
        ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
        descriptors.callback(os.close, ruleset)
        grants = dict.fromkeys(devices, of_files) | dict.fromkeys(folders, rights)
        for path, granted in grants.items():
            opened = os.open(path, os.O_PATH)
            descriptors.callback(os.close, opened)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", granted, opened), 0)
        yield restrict

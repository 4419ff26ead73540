"""Asks the kernel about the memory of a storage, and gives its pages back."""

import ctypes
import mmap
from pathlib import Path

from torch import UntypedStorage

_FIXED, _NO_RESERVE = 0x10, 0x4000  # flags of mmap that Python does not name
_library = ctypes.CDLL(None)
_library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


def clear(storage: UntypedStorage) -> None:
    """Afterwards it reads as zeros and takes no memory. The kernel does not count it against a fork either."""
    start = storage.data_ptr()
    end = start + storage.nbytes()
    first_page, end_of_pages = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _FIXED | _NO_RESERVE
    _library.mmap(first_page, end_of_pages - first_page, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    ctypes.memset(start, 0, first_page - start)
    ctypes.memset(end_of_pages, 0, end - end_of_pages)


class MappedFiles:
    """Knows which addresses belong to a file on the disk that has at least that many bytes."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self._ranges: list[range] = []

    def have(self, address: int) -> bool:
        if not any(address in each for each in self._ranges):
            self._ranges = [each for each in _ranges_of_files() if len(each) >= self._least_bytes]
        return any(address in each for each in self._ranges)


def _ranges_of_files() -> list[range]:
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if b" /" in line and b" /dev/" not in line and b" /memfd:" not in line:
            start, _, end = line.partition(b" ")[0].partition(b"-")
            found.append(range(int(start, 16), int(end, 16)))
    return found

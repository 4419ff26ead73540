"""The stand-in's own functions, as the worker calls them."""

import ctypes

_library = ctypes.PyDLL(None)


def claim() -> None:
    """Only this process may allocate on the device. Its settings are read from the environment again."""
    _library.standin_most_used.restype = _library.standin_launches.restype = ctypes.c_size_t
    _library.standin_unsupported.restype = ctypes.c_char_p
    _library.standin_claim()


def set_allowance(size: int) -> None:
    _library.standin_set_allowance(ctypes.c_size_t(size))


def choose_kernels(built_for: list[str], capability: int) -> bool:
    """Tells whether any would run. Binary code serves later minor versions, and PTX serves every later card."""
    built = [(kind, int(version)) for kind, _, version in (name.rstrip("af").partition("_") for name in built_for)]
    earlier = [(kind, version) for kind, version in built if version <= capability]
    usable = [version for kind, version in earlier if kind == "compute" or version // 10 == capability // 10]
    _library.standin_set_kernels_version(max(usable or [version for _, version in built[:1]]))
    return bool(usable)


def has_cudnn() -> bool:
    return bool(_library.standin_has_cudnn())


def set_fallback(is_there: bool) -> None:
    """While it is there, this thread is refused what does not fit, even in a run that stretches the capacity."""
    _library.standin_set_fallback(is_there)


def most_reserved() -> int:
    """Unlike torch's counter, the script cannot reset it."""
    return int(_library.standin_most_used(0))


def kernels_launched() -> int:
    return int(_library.standin_launches())


def unsupported_library() -> str | None:
    name = _library.standin_unsupported()
    return name.decode() if name else None

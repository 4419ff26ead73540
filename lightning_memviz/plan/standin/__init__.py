"""Builds the stand-in for CUDA on first use, and gives the environment of a process that runs on it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from lightning_memviz.errors import MemvizError

_SOURCES = Path(__file__).parent
_LIBRARY = "libmemviz_standin.so"
_STANDS_FOR = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def environment() -> dict[str, str]:
    """The variables to add. The library is preloaded by name, because LD_PRELOAD cannot hold a path with a space."""
    folder = str(_built())
    first = {"LD_PRELOAD": _LIBRARY, "LD_LIBRARY_PATH": folder}
    paths = {name: ":".join(filter(None, [value, os.environ.get(name)])) for name, value in first.items()}
    return {**paths, "TRITON_LIBCUDA_PATH": folder}


def _built() -> Path:
    sources = sorted(_SOURCES.glob("*.[ch]"))
    machine = f"{platform.machine()} {platform.libc_ver()}"  # a cluster's machines share one home folder
    digest = hashlib.sha256(b"".join([machine.encode(), *(file.read_bytes() for file in sources)])).hexdigest()
    folder = cache_home() / "lightning-memviz" / f"standin-{digest[:16]}"
    if not (folder / _LIBRARY).exists():
        compiler = _compiler()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as draft:  # another process may be building it too
                _compile(compiler, [file for file in sources if file.suffix == ".c"], Path(draft))
                for name in (*_STANDS_FOR, _LIBRARY):
                    Path(draft, name).replace(folder / name)
        except OSError as error:
            raise MemvizError(f"cannot build the stand-in for CUDA ({error}): set XDG_CACHE_HOME") from error
    return folder


def _compiler() -> list[str]:
    commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC", "").strip() else [["gcc"], ["cc"], ["clang"]]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise MemvizError("a plan needs a C compiler, and none was found: install gcc, or set CC to one")


def _compile(compiler: list[str], sources: list[Path], folder: Path) -> None:
    flags = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-ldl", "-lpthread"]
    command = [*compiler, *map(str, sources), *flags, "-o", str(folder / _LIBRARY)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), f"exit status {done.returncode}")
        raise MemvizError(f"the C compiler {compiler[0]} could not build the stand-in for CUDA: {cause}")
    for name in _STANDS_FOR:
        (folder / name).symlink_to(_LIBRARY)

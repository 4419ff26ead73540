"""This module builds our C libraries on first use, and gives the environment of a process that preloads them."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_memviz.errors import MemvizError


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


@dataclass(frozen=True)
class Library:
    sources: Path
    stands_for: tuple[str, ...] = ()  # other libraries' file names
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"libmemviz_{self.sources.name}.so"

    @staticmethod
    def environment(libraries: Sequence["Library"]) -> dict[str, str]:
        """Returns the variables that preload the libraries by name, as LD_PRELOAD cannot hold a path with a space."""
        return {
            "LD_PRELOAD": _in_front_of("LD_PRELOAD", [each.name for each in libraries]),
            "LD_LIBRARY_PATH": _in_front_of("LD_LIBRARY_PATH", [str(each.built()) for each in libraries]),
        }

    def built(self) -> Path:
        """Returns the library's folder, and builds the library if it is not there yet."""
        files = sorted(self.sources.glob("*.[ch]"))
        machine = f"{platform.machine()} {platform.libc_ver()}"  # a cluster's machines share one home folder
        digest = hashlib.sha256(machine.encode())
        for file in files:
            digest.update(file.read_bytes())
        folder = cache_home() / "lightning-memviz" / f"{self.sources.name}-{digest.hexdigest()[:16]}"
        if not (folder / self.name).exists():
            self._build([file for file in files if file.suffix == ".c"], folder)
        return folder

    def _build(self, files: list[Path], folder: Path) -> None:
        compiler = _compiler()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as draft:  # another process may be building it too
                self._compile(compiler, files, Path(draft))
                for name in (*self.stands_for, self.name):
                    Path(draft, name).replace(folder / name)
        except OSError as error:
            raise MemvizError(f"cannot build {self.name} ({error}): set XDG_CACHE_HOME") from error

    def _compile(self, compiler: list[str], files: list[Path], folder: Path) -> None:
        soname = self.name
        if self.stands_for:
            soname = self.stands_for[0]
        flags = ["-O2", "-std=gnu11", "-shared", "-fPIC", f"-Wl,-soname,{soname}", *self.flags, "-ldl", "-lpthread"]
        command = [*compiler, *map(str, files), *flags, "-o", str(folder / self.name)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = (line for line in done.stderr.splitlines() if "error" in line)
            cause = next(errors, f"exit status {done.returncode}")
            raise MemvizError(f"the C compiler {compiler[0]} could not build {self.name}: {cause}")
        for name in self.stands_for:
            (folder / name).symlink_to(self.name)


def _in_front_of(variable: str, values: list[str]) -> str:
    """Returns the values, followed by those that the environment variable has now."""
    if existing := os.environ.get(variable):
        values = [*values, existing]
    return ":".join(values)


def _compiler() -> list[str]:
    commands = [["gcc"], ["cc"], ["clang"]]
    if os.environ.get("CC", "").strip():
        commands = [shlex.split(os.environ["CC"])]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise MemvizError("a plan needs a C compiler, and none was found: install gcc, or set CC to one")

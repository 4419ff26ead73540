"""The overlay is the script's private view of the file system. `overlay.h` says how it works."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lightning_memviz.errors import MemvizError
from lightning_memviz.plan.overlay import downloads, journal
from lightning_memviz.plan.preloading import Library

LIBRARY = Library(Path(__file__).parent, flags=("-fvisibility=hidden",))
SHARED_MEMORY = Path("/dev/shm")
_ALLOWED_FILE = "allowed"
_PARTIAL = stat.S_ISVTX | 0o755  # the mode of a folder that the real one shows through


class Overlay:
    """An overlay lasts for all runs of one command. Its owner removes ``folders`` in the end.

    Args:
        scratch: A folder of the plan's own, with no link in its path.
        allowed: Folders that the script may really change.
        hosts: Those that it may really reach: each a name, an address, either with a port, or a Unix socket's path.
    """

    def __init__(self, scratch: Path, allowed: Sequence[Path], hosts: Sequence[str] = ()) -> None:
        self._scratch = scratch
        self.journal = journal.Journal(scratch / "journal")
        for name in ("own", "own_datagrams", "names", "allowed"):  # `network.c` says what each is for
            (scratch / "network" / name).mkdir(parents=True)
        for host in hosts:
            (scratch / "network" / "allowed" / host.replace("/", "|")).touch()
        (scratch / _ALLOWED_FILE).write_bytes(b"\0".join(map(os.fsencode, allowed)))
        self._direct = [scratch, *filter(Path.exists, allowed)]
        # A script may skip its download if the folder is there. So these are made in the view, and kept in the end.
        self._new = [each for each in allowed if not each.exists()]
        # By the real folder, the deepest first. Large downloads and shared memory stay on their own file systems.
        self._uppers: dict[Path, Path] = {}
        for real in sorted({*downloads.caches(), SHARED_MEMORY.resolve()}, reverse=True):
            with contextlib.suppress(OSError):  # it is missing, or read-only
                self._uppers[real] = Path(tempfile.mkdtemp(prefix=".memviz-plan-", dir=real), "upper")
        self.folders = [upper.parent for upper in self._uppers.values()]
        self._uppers[Path("/")] = scratch / "overlay" / "upper"
        self._make_folders()

    @property
    def writable(self) -> list[Path]:
        return [*self._direct, *self.folders]

    def environment(self) -> dict[str, str]:
        """Returns the variable that the library reads: the journal, and then two lines for each real folder."""
        lines = [str(self.journal.file)]
        for folder in (*self._direct, Path("/proc")):  # these have no upper folder
            lines += [str(folder).rstrip("/"), ""]
        for real, upper in self._uppers.items():
            lines += [str(real).rstrip("/"), str(upper)]
        return {"MEMVIZ_OVERLAY": "\n".join(lines)}

    def changed(self) -> list[str]:
        """Returns what the script meant to write or delete, but for caches. A folder stands for what is in it."""
        opened = map(Path, self.journal.entries(journal.OPENED))
        copies = [path for path in opened if _mtime(self._upper(path)) != _mtime(path)]
        paths = dict.fromkeys([*map(Path, self.journal.entries(journal.CHANGED)), *copies])
        ignored = self._caches() + self._new
        changed = []
        for path in paths:
            is_in_a_changed_folder = any(parent in paths for parent in path.parents)
            is_ignored = any(path.is_relative_to(folder) for folder in ignored)
            if not (is_in_a_changed_folder or is_ignored or self._is_temporary(path)):
                changed.append(str(path))
        return changed

    @contextlib.contextmanager
    def showing(self, files: Mapping[str, bytes]) -> Iterator[None]:
        """Meanwhile the script sees that content in those files. Their paths have no link."""
        with contextlib.ExitStack() as undoing:
            for name, content in files.items():
                file, upper = Path(name), self._upper(Path(name))
                if any(map(file.is_relative_to, self._direct)):
                    raise MemvizError(f"--allow-write covers {file.name}, so a plan cannot change a copy of it")
                for folder in reversed(upper.parents):
                    folder.mkdir(_PARTIAL, exist_ok=True)
                upper.unlink(missing_ok=True)
                upper.write_bytes(content)
                shutil.copymode(file, upper)
                undoing.callback(shutil.copy2, file, upper)
            yield

    def refused(self) -> list[str]:
        return self.journal.entries(journal.REFUSED_WRITE)

    def keep_results(self) -> None:
        """Keeps the real downloads, and the allowed folders that were new."""
        downloads.keep(self._uppers, self._scratch)
        for folder in self._new:
            if self._upper(folder).is_dir():
                shutil.copytree(
                    self._upper(folder),
                    folder,
                    copy_function=shutil.copy,
                    dirs_exist_ok=True,
                    ignore_dangling_symlinks=True,
                )

    def start_afresh(self) -> None:
        self.keep_results()
        self.journal.file.unlink(missing_ok=True)
        for folder in self._uppers.values():
            shutil.rmtree(folder, ignore_errors=True)
        self._make_folders()

    def _make_folders(self) -> None:
        """Makes the upper folders.

        The folder around the plan's own is among them, so that a listing of it goes through the view.
        """
        for upper in self._uppers.values():
            upper.mkdir(_PARTIAL, parents=True, exist_ok=True)
        for folder in reversed(self._scratch.parents):
            self._upper(folder).mkdir(_PARTIAL, exist_ok=True)

    def _caches(self) -> list[Path]:
        """Returns the folders that count as caches. One that holds the working folder does not."""
        with_own_upper = [real for real in self._uppers if real != Path("/")]
        hidden_in_home = Path.home().glob(".*/")
        caches = [*with_own_upper, *downloads.caches(), *hidden_in_home]
        return [each for each in caches if not Path.cwd().is_relative_to(each)]

    def _is_temporary(self, path: Path) -> bool:
        """Tells whether the script made it in the folder for temporary files, as compilers and multiprocessing do."""
        return path.parent in (self._scratch.parent, Path("/tmp")) and path.parent != Path.cwd() and not path.exists()

    def _upper(self, path: Path) -> Path:
        real = next(filter(path.is_relative_to, self._uppers))
        return self._uppers[real] / path.relative_to(real)


def is_kept(scratch: Path, file: Path) -> bool:
    """Tells a process of the plan whether that file would outlast it."""
    allowed = filter(None, (scratch / _ALLOWED_FILE).read_bytes().split(b"\0"))
    return any(file.resolve().is_relative_to(os.fsdecode(folder)) for folder in allowed)


def _mtime(file: Path) -> int | None:
    if not file.exists():
        return None
    return file.stat().st_mtime_ns

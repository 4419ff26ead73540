"""A delivery is what an adapter is handed."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_memviz.report.outputs import Outputs
from lightning_memviz.store.files import FsPath

MAX_ROWS = 10_000  # W&B cuts a table there


class Delivery(NamedTuple):
    outputs: Outputs
    folder: FsPath | None  # None where it could not be made
    step: int
    is_written: bool  # whether the folder has the files
    is_cancelled: Callable[[], bool] = bool  # once it is true, start no more calls

    @property
    def name(self) -> str:
        """Returns ``memviz``, or ``memviz-1`` for a second run, so that it overwrites nothing of the first."""
        if not self.folder:
            return "memviz"
        return self.folder.name

    @contextlib.contextmanager
    def local_files(self) -> Iterator[list[Path]]:
        """Yields the paths of the files on the local disk: where they are, or in a temporary folder."""
        files = self.outputs.files
        if self.folder and self.folder.is_local and self.is_written:
            yield [Path(self.folder.path, name) for name in files]
            return
        with tempfile.TemporaryDirectory() as scratch:
            self.outputs.write(FsPath.of(scratch))
            yield [Path(scratch, name) for name in files]

"""Runs the cells of a notebook in order, with IPython's magics and shell lines. The file stays as it is."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_memviz.errors import MemvizError
from lightning_memviz.inert import do_nothing


def check(file: str) -> None:
    if not find_spec("IPython"):
        raise MemvizError(f"{file}: a notebook needs IPython: pip install 'lightning-memviz[notebook]'")
    _code_cells(file)


def _code_cells(file: str) -> list[str]:
    try:
        cells = json.loads(Path(file).read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError) as error:
        raise MemvizError(f"{file}: this is no notebook of format 4: {error!r}") from error


def main(file: str) -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    class Shell(InteractiveShell):
        """It has no screen, and leaves the showing of an error to Python."""

        enable_gui = enable_matplotlib_gui = showtraceback = showsyntaxerror = do_nothing

    cells = _code_cells(file)
    os.chdir(Path(file).absolute().parent)  # as Jupyter does
    os.environ.setdefault("MPLBACKEND", "agg")
    sys.path[0] = os.getcwd()
    sys.argv = sys.argv[1:]
    shell: Any = Shell.instance(config=Config(HistoryManager={"enabled": False}))
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()


if __name__ == "__main__":
    main(sys.argv[1])

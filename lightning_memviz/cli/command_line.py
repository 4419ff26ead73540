"""This module turns the words after `run` or `plan` into the command that they stand for."""

import ast
import itertools
import os
import re
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path

from lightning_memviz.attach import notebook
from lightning_memviz.errors import MemvizError

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyz")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")  # as in CUDA_VISIBLE_DEVICES=0,1 python train.py
_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".pbs")


def command_of(arguments: Namespace, provided: Collection[str] = ()) -> list[str]:
    """``provided`` has the programs that the command will find, though this machine may lack them."""
    words = [*(arguments.module or ()), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        name = arguments.command
        raise MemvizError(
            f"{name} needs a script, a program, or -m and a module (see `lightning-memviz {name} --help`)"
        )
    if arguments.module is not None:
        return [sys.executable, "-m", *words]
    variables = list(itertools.takewhile(_ASSIGNMENT.match, words[:-1]))
    program, *rest = words[len(variables) :]
    starter = [program]
    if "sbatch" in provided and _is_a_batch_script(program):
        starter = ["sbatch", program]
    elif program not in provided:
        starter = _starter_of(program)
    if variables:
        return ["env", *variables, *starter, *rest]
    return [*starter, *rest]


def _is_a_batch_script(word: str) -> bool:
    if not os.path.isfile(word) or word.endswith(_PYTHON_SUFFIXES):
        return False
    with open(word, "rb") as content:
        return b"\n#SBATCH" in b"\n" + content.read(2**14)


def _starter_of(word: str) -> list[str]:
    """Returns the words that start a program or a script.

    What a shell would run is run as it would be. Any other file gets the interpreter that it needs.
    """
    # A launcher such as torchrun lies beside this Python, even if its environment was not activated.
    program = shutil.which(word) or shutil.which(word, path=os.path.dirname(sys.executable))
    is_a_local_script = word.endswith(_PYTHON_SUFFIXES) and os.sep not in word and os.path.exists(word)
    if program and not is_a_local_script:
        if _shebang_of(program) or _is_binary(program):
            return [program]
        word = program
    if not os.path.exists(word):
        raise MemvizError(f"{word}: no such script or program")
    if word.endswith(".ipynb"):
        notebook.check(word)
        return [sys.executable, "-m", notebook.__name__, word]
    if word.endswith(_PYTHON_SUFFIXES) or not os.path.isfile(word):  # a look into a pipe would use it up
        return [sys.executable, word]
    if shebang := _shebang_of(word):
        return [*shebang, word]
    if word.endswith(_SHELL_SUFFIXES) or not _is_python_source(word):
        return [shutil.which("bash") or "/bin/sh", word]
    return [sys.executable, word]


def _first_line(file: str) -> bytes:
    with open(file, "rb") as content:
        return content.readline(4096)  # a binary file may have no line break


def _is_binary(file: str) -> bool:
    return b"\0" in _first_line(file)


def _shebang_of(file: str) -> list[str]:
    """Returns the interpreter, and its one argument if it has any."""
    line = _first_line(file).removeprefix(b"\xef\xbb\xbf")
    if not line.startswith(b"#!"):
        return []
    return os.fsdecode(line[2:]).strip().split(maxsplit=1)


def _is_python_source(file: str) -> bool:
    """Tells whether the file parses as Python and imports something.

    Parsing alone is not enough: a line such as `./train --fast` is no Python, but `nvidia-smi` is.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(Path(file).read_bytes())
    except (SyntaxError, ValueError):
        return False
    return any(isinstance(node, ast.Import | ast.ImportFrom) for node in ast.walk(tree))

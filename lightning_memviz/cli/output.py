"""This module prints the results of the commands."""

import json
import os
import sys
from argparse import Namespace
from typing import Any, TextIO

from lightning_memviz.report import text


def show(lines: str, stream: TextIO | None = None) -> None:
    """Prints the lines. A reader that has gone away, as `head` does, must not change the exit status."""
    try:
        text.show(lines, stream)
    except BrokenPipeError:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, (stream or sys.stdout).fileno())


def print_result(arguments: Namespace, data: dict[str, Any], lines: str) -> int:
    if arguments.json:
        show(json.dumps(data, indent=2))
    else:
        show(lines)
    return 0

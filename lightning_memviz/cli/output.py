"""What the commands print."""

import json
import os
import sys
from argparse import Namespace
from typing import Any, TextIO

from lightning_memviz.report import text


def show(lines: str, stream: TextIO | None = None) -> None:
    """A reader that has gone away, as `head` does, must not change the exit status."""
    try:
        text.show(lines, stream)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stdout).fileno())


def print_result(arguments: Namespace, data: dict[str, Any], lines: str) -> int:
    show(json.dumps(data, indent=2) if arguments.json else lines)
    return 0

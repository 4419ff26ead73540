"""The log of decisions, which LIGHTNING_MEMVIZ_DEBUG=1 prints to stderr."""

import contextlib
import os
import sys
import traceback

from lightning_memviz.model.units import printable

SWITCH = "LIGHTNING_MEMVIZ_DEBUG"
PREFIX = "lightning_memviz debug"


def is_on() -> bool:
    return os.environ.get(SWITCH) == "1"


def log(topic: str, message: str) -> None:
    """Says what was decided and why. It does not use `logging`, whose settings are the job's."""
    if not is_on():
        return
    lines = [f"{PREFIX} [{os.getpid()}] {topic}: {printable(line)}\n" for line in message.splitlines()]
    with contextlib.suppress(OSError, ValueError):  # the job has closed the stream
        sys.stderr.write("".join(lines))


def log_error(error: BaseException) -> None:
    if is_on():
        log("guard", "".join(traceback.format_exception(error)))

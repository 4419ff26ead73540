"""The command `run` measures a training script, with no edit to it."""

import os
import signal
import subprocess
import tempfile
from argparse import Namespace
from typing import Any

from lightning_memviz.attach import reporter, settings
from lightning_memviz.cli.command_line import command_of
from lightning_memviz.errors import MemvizError


def run(arguments: Namespace) -> int:
    """This process becomes the command, so that the streams, the signals and the exit status are all its own."""
    command = command_of(arguments)
    options = _options(arguments)
    descriptor, notes = tempfile.mkstemp(prefix="lightning-memviz-")
    os.close(descriptor)
    given = settings.Settings(options, os.path.abspath("memviz"), notes, os.getpid())
    env = {**os.environ, **given.environment()}
    if os.name != "posix":  # Windows cannot replace a process
        status = subprocess.call(command, env=env)
        settings.report(notes)
        return status
    reporter.start(notes)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        os.unlink(notes)
        raise MemvizError(f"{command[0]}: it, or the interpreter in its first line, cannot be run: {error}") from error


def _options(arguments: Namespace) -> dict[str, Any]:
    for name, least in {"trace_steps": 0, "trace_every_n_steps": 1}.items():
        value = getattr(arguments, name)
        if value is not None and value < least:
            raise MemvizError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    folder = arguments.output
    if folder and "://" not in folder:
        folder = os.path.abspath(os.path.expanduser(folder))  # the script may change its folder
        if os.path.isfile(folder):
            raise MemvizError(f"{folder}: is a file, and a run needs a folder")
    return {
        "dirpath": folder or None,
        "trace_steps": arguments.trace_steps,
        "trace_every_n_steps": arguments.trace_every_n_steps,
        "log_every_n_steps": None,
        "verbose": not arguments.quiet,
    }

"""Runs a script or a module in a fork of the server, as Python would."""

import os
import runpy
import sys

from lightning_memviz.plan.worker.attachment import attach


def run(arguments: list[str]) -> None:
    """``arguments`` are those of Python. An error goes on to Python itself, and so to the plan's exit handler."""
    sys.orig_argv = [sys.executable, *arguments]
    attach()
    try:
        _run_as_main(arguments)
    except SystemExit as exit_:
        sys.exit(exit_.code)  # the plan sees this call, and not a `raise`


def _run_as_main(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")

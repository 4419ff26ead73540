"""The other end of `plan.processes.Server`. Nothing here may touch the device, since a fork could not use it then."""

import gc
import io
import json
import os
import sys
from importlib import import_module

from lightning_memviz.plan.protocol import OUTPUT_FILE, RUN_FOLDER, scratch_folder


def fork_for_each_run(answers: int) -> list[str]:
    """Returns only in a fork, with the arguments for Python."""
    for line in io.FileIO(0, closefd=False):  # with no buffer, which the script would inherit
        arguments, modules = json.loads(line)
        for name in modules:
            import_module(name)
        gc.freeze()
        sys.stdout.flush()
        sys.stderr.flush()
        worker = os.fork()
        if not worker:
            _become_the_worker(answers)
            return list(arguments)
        _, status = os.waitpid(worker, 0)
        _answer(answers, os.waitstatus_to_exitcode(status))
    os._exit(0)


def _become_the_worker(answers: int) -> None:
    os.setsid()
    _answer(answers, os.getpid())
    os.close(answers)
    with open(os.devnull) as nothing, (scratch_folder() / RUN_FOLDER / OUTPUT_FILE).open("ab") as output:
        for stream, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), stream)


def _answer(answers: int, number: int) -> None:
    os.write(answers, number.to_bytes(4, "little", signed=True))

"""Starts a plan's command, and ends all of its processes.

A script for this very Python starts as a fork of a server, so that all runs of one plan share the import of torch.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from lightning_memviz.plan.overlay import landlock
from lightning_memviz.plan.protocol import SERVER_MODULE


class Started(Protocol):
    """This is the command's first process. Its id is that of a process group too."""

    pid: int

    def status(self, seconds: float) -> int | None:
        """Returns the exit status, if the process ends within that time."""


def _start(
    command: Sequence[str], env: dict[str, str], writable: Iterable[Path], output: Path, **options: Any
) -> subprocess.Popen[bytes]:
    with output.open("ab") as file, landlock.writing_only_in(writable) as restrict:
        return subprocess.Popen(
            command, env=env, stdout=file, stderr=file, start_new_session=True, preexec_fn=restrict, **options
        )


class Program:
    """Runs any command. `env` starts it, so that the preloaded library has a look at it as at any later program."""

    def __init__(self, command: Sequence[str], env: dict[str, str], writable: Iterable[Path], output: Path) -> None:
        self._process = _start(["/usr/bin/env", *command], env, writable, output, stdin=subprocess.DEVNULL)
        self.pid = self._process.pid

    def status(self, seconds: float) -> int | None:
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None


class Server:
    """It answers each request with the id of a fork, and then with its exit status. It ends when its input does.

    Args:
        output: Gets what the imports print.
    """

    def __init__(self, env: dict[str, str], writable: Iterable[Path], output: Path) -> None:
        self._answers, theirs = os.pipe()
        command = [sys.executable, "-m", SERVER_MODULE, str(theirs)]
        self.process = _start(command, env, writable, output, bufsize=0, stdin=subprocess.PIPE, pass_fds=[theirs])
        self.pid = self.process.pid  # that of the latest fork, once there is one
        os.close(theirs)

    def ask_for_a_fork(self, arguments: Sequence[str], modules: Sequence[str]) -> None:
        """``arguments`` are those of Python. The server first imports the ``modules``."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{json.dumps([arguments, modules])}\n".encode())

    def await_the_fork(self) -> Started:
        self.pid = self._next_number() or self.process.pid
        return self

    def status(self, seconds: float) -> int | None:
        has_answered, _, _ = select.select([self._answers], [], [], seconds)
        if not has_answered:
            return None
        status = self._next_number()
        if status is None:  # the server itself has ended
            return self.process.wait()
        return status

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        os.close(self._answers)

    def _next_number(self) -> int | None:
        data = os.read(self._answers, 4)
        if not data:
            return None
        return int.from_bytes(data, "little", signed=True)


def arguments_for_our_python(command: Sequence[str]) -> list[str] | None:
    """Returns the script, or `-m` and the module, with what follows. It is None if a fork cannot run the command."""
    program, *arguments = command
    if not _is_our_python(program):
        if not _is_our_python(_interpreter_of(program)):
            return None
        arguments = list(command)
    if arguments[:1] == ["-u"]:  # all output of a plan is unbuffered
        del arguments[0]
    if arguments[:1] == ["-m"] and len(arguments) > 1:
        return arguments
    if arguments and os.path.isfile(arguments[0]):
        return arguments
    return None


def _is_our_python(program: str) -> bool:
    """The Pythons of two environments may be links to one file, so the folder counts too."""
    path = shutil.which(program)
    if not path:
        return False
    is_beside_ours = os.path.samefile(os.path.dirname(os.path.abspath(path)), os.path.dirname(sys.executable))
    return is_beside_ours and os.path.samefile(path, sys.executable)


def _interpreter_of(program: str) -> str:
    if not os.path.isfile(program):
        return ""
    with open(program, "rb") as file:
        line = os.fsdecode(file.readline(4096))
    if not line.startswith("#!"):
        return ""
    return line[2:].strip().removeprefix("/usr/bin/env ")


def of_the_plan(marker: str, servers: Iterable[Server]) -> list[psutil.Process]:
    """Returns the processes that have that variable in their environment, but for the servers."""
    spared = {server.process.pid for server in servers}
    found = []
    for pid in set(psutil.pids()) - spared:
        with contextlib.suppress(OSError, psutil.Error):  # it has ended, or is another user's
            if os.fsencode(marker) in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(psutil.Process(pid))
    return found


def end_all(first: Started, others: Sequence[psutil.Process]) -> None:
    """All are stopped before any is killed, so that no shell or launcher reacts to the end of its child."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(first.pid, number)
        for process in others:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

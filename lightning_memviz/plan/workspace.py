"""What the runs of one command share: the scratch folder, the overlay, the servers, and a process that cleans up."""

import contextlib
import importlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from lightning_memviz.plan import cluster, processes
from lightning_memviz.plan.overlay import Overlay
from lightning_memviz.plan.processes import Program, Server, Started

# It reads the id of each command's process group, and an empty line when that has ended. Its input ends when we do.
# A child that has left the group still has this plan's folder in its environment.
_JANITOR = """
while read -r group; do running=$group; done
[ -z "$running" ] || kill -s KILL -- "-$running"
for each in $(grep -lsF "MEMVIZ_OVERLAY=$1/" /proc/[0-9]*/environ); do each=${each%/*}; kill -s KILL "${each##*/}"; done
rm -rf -- "$@" || { sleep 1; chmod -R u+rwx -- "$@"; rm -rf -- "$@"; }
"""


@dataclass
class Workspace:
    """Attributes:
    shared_modules: What the script has been seen to import, and a server can import for it.
    """

    scratch: Path
    overlay: Overlay
    _janitor: IO[bytes]
    shared_modules: list[str] = field(default_factory=list)
    _servers: dict[tuple[str, ...], Server] = field(default_factory=dict)  # by their environment

    def start(self, command: Sequence[str], env: dict[str, str], output: Path) -> Started:
        """Starts a command. Until `end` is called, it ends if this process does, even by SIGKILL."""
        arguments = processes.arguments_for_our_python(command)
        started: Started
        if arguments:
            server = self._server(env, output)
            server.ask_for_a_fork(arguments, self.shared_modules)
            _import_the_report()
            started = server.await_the_fork()
        else:
            started = Program(command, env, self.overlay.writable, output)
        self._janitor.write(b"%d\n" % started.pid)
        _import_the_report()
        return started

    def end(self, started: Started, *, has_exited: bool) -> None:
        processes.end_all(started, self.processes())
        while not has_exited:
            has_exited = started.status(1) is not None
        self._janitor.write(b"\n")

    def processes(self) -> list[psutil.Process]:
        """Returns those of the command that are still there."""
        return processes.of_the_plan(f"MEMVIZ_OVERLAY={self.scratch}/", self._servers.values())

    def start_afresh(self) -> None:
        self.close_servers()
        self.shared_modules = []
        self.overlay.start_afresh()

    def close_servers(self) -> None:
        while self._servers:
            _, server = self._servers.popitem()
            server.close()

    def _server(self, env: dict[str, str], output: Path) -> Server:
        key = tuple(env.values())
        if key not in self._servers:
            self._servers[key] = Server(env, self.overlay.writable, output)
        return self._servers[key]


def _import_the_report() -> None:
    """It is needed at the end, and this process has nothing else to do while the command starts."""
    importlib.import_module("lightning_memviz.report.outputs")


@contextlib.contextmanager
def workspace(allowed: Sequence[Path], hosts: Sequence[str] = ()) -> Iterator[Workspace]:
    """``allowed`` has the folders that the script may really change, and ``hosts`` what it may really reach."""
    scratch = Path(tempfile.mkdtemp(prefix="memviz-plan-")).resolve()
    overlay = Overlay(scratch, allowed, hosts)
    command = ["/bin/sh", "-c", _JANITOR, "sh", *map(str, (scratch, *overlay.folders))]
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, bufsize=0, start_new_session=True, **streams) as janitor:
        assert janitor.stdin
        shared = Workspace(scratch, overlay, janitor.stdin)
        try:
            cluster.write_programs(scratch)
            yield shared
        finally:
            shared.close_servers()
            overlay.keep_results()

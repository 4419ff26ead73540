"""What the runs of one command share: the scratch folder, the overlay, the servers, and a process that cleans up."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from lightning_memviz.plan.overlay import Overlay
from lightning_memviz.plan.servers import Server

# It reads the id of each worker's process group, and an empty line when that has ended. Its input ends when we do.
# A child that has left the group still has this plan's folder in its environment.
_JANITOR = """
while read -r group; do running=$group; done
[ -z "$running" ] || kill -s KILL -- "-$running"
for each in $(grep -lsF "MEMVIZ_OVERLAY=$1/" /proc/[0-9]*/environ); do each=${each%/*}; kill -s KILL "${each##*/}"; done
rm -rf -- "$@" || { sleep 1; chmod -R u+rwx -- "$@"; rm -rf -- "$@"; }
"""


@dataclass
class Workspace:
    scratch: Path
    overlay: Overlay
    _janitor: IO[bytes]
    _servers: dict[tuple[str, ...], Server] = field(default_factory=dict)  # by their environment

    def server(self, env: dict[str, str], output: Path) -> Server:
        if (key := tuple(env.values())) not in self._servers:
            self._servers[key] = Server(env, self.overlay.writable, output)
        return self._servers[key]

    def start_afresh(self) -> None:
        self.close_servers()
        self.overlay.start_afresh()

    def close_servers(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    @contextlib.contextmanager
    def running(self, process_group: int) -> Iterator[None]:
        """Meanwhile the group ends if this process does, even by SIGKILL."""
        self._janitor.write(b"%d\n" % process_group)
        try:
            yield
        finally:
            self._janitor.write(b"\n")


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
            yield shared
        finally:
            shared.close_servers()
            overlay.keep_results()

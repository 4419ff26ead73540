"""Runs this interpreter in new processes."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from helpers import TESTS, fork_server


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(world):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", *address, "--nproc-per-node", world]


def _environment(extra):
    paths = filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **(extra or {})}


def run_python(*arguments, env=None, cwd=None, succeeds=True, timeout=400):
    """Requires that it ends as expected, unless ``succeeds`` is None."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=_environment(env), cwd=cwd, capture_output=True, text=True, timeout=timeout)
    assert succeeds in (None, done.returncode == 0), f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done


class WarmPython:
    """As `run_python`, in a process that has torch and Lightning imported already.

    So `env` does not reach what they read as they load. Give that to the constructor, or use `run_python`.
    """

    def __init__(self, exits: contextlib.ExitStack, env=None):
        self._env, self._prefix = env or {}, []
        if sys.platform != "linux":  # elsewhere torch does not survive a fork
            return
        address = os.path.join(exits.enter_context(tempfile.TemporaryDirectory()), "socket")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            command = [sys.executable, fork_server.__file__, "serve", str(listener.fileno())]
            server = subprocess.Popen(command, env=_environment(env), pass_fds=[listener.fileno()])
        exits.callback(server.wait)
        exits.callback(server.kill)
        self._prefix = ["-S", "-I", fork_server.__file__, "run", address]

    def __call__(self, *arguments, env=None, **options):
        return run_python(*self._prefix, *arguments, env={**self._env, **(env or {})}, **options)

    def each(self, environments, *arguments, **options):
        """At the same time, once with each environment."""
        with ThreadPoolExecutor(len(environments)) as pool:
            return list(pool.map(lambda env: self(*arguments, env=env, **options), environments))

    def ranks(self, world, *arguments, **options):
        """As a cluster's launcher starts them."""
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job["WORLD_SIZE"] = job["LOCAL_WORLD_SIZE"] = str(world)
        ranks = [{**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
        return self.each(ranks, *arguments, **options)

"""Runs the script once, in a worker process on the stand-in."""

import contextlib
import os
import re
import runpy
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from lightning_memviz import debug
from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan import overlay, standin, watching
from lightning_memviz.plan.protocol import CAPTURE_FILE, HEARTBEAT_FILE, OUTPUT_FILE, Request, Result
from lightning_memviz.plan.servers import Server
from lightning_memviz.plan.workspace import Workspace
from lightning_memviz.report.sentences.notes import sentences
from lightning_memviz.store import codec

_MAX_PATHS = 1000
_DENIED = re.compile(r"(?i)(: |\] )permission denied($|: | \(os error)")
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",  # should anything reach a real driver, it finds no GPU
    "STANDIN_IS_PLAN": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "LIGHTNING_MEMVIZ_STRICT": "1",
    # Kernels take no time here, so what Inductor tunes must not reach the caches of real runs.
    **dict.fromkeys((f"TORCHINDUCTOR_{cache}_REMOTE_CACHE" for cache in ("FX_GRAPH", "AUTOTUNE", "AUTOGRAD")), "0"),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # No other rank would answer these.
    "TORCH_NCCL_RANKS_PER_ROOT": str(2**30),
    **dict.fromkeys(("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_DIST_INIT_BARRIER"), "0"),
}


class ScriptFailed(MemvizError):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


@dataclass
class WorkerRun:
    result: Result
    capture: Capture | None


def check_machine() -> None:
    if sys.platform != "linux":
        raise MemvizError("a plan runs only on Linux, where CUDA's libraries can be replaced")
    spec = find_spec("torch")
    if not spec or not spec.origin:
        raise MemvizError("a plan needs torch, and it is not installed")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # importing torch would take seconds
    if str(build["cuda"]).partition(".")[0] not in ("12", "13"):
        kind = "a CPU build"
        if build["cuda"]:
            kind = f"for CUDA {build['cuda']}"
        elif build.get("hip"):
            kind = "for ROCm"
        raise MemvizError(
            f"a plan needs a CUDA 12 or CUDA 13 build of torch, and torch {build['__version__']} is {kind}. "
            "A CUDA build installs and plans without a GPU."
        )


def run_worker(request: Request, workspace: Workspace, tell: Callable[[str], None]) -> WorkerRun:
    gpu = request.machine.gpu
    with tempfile.TemporaryDirectory(dir=workspace.scratch, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        request.save(folder)
        env = {
            **os.environ,
            **standin.environment(overlay.LIBRARY),
            **workspace.overlay.environment(),
            **_FIXED,
            "STANDIN_NAME": gpu.card.name,
            "STANDIN_BYTES": str(gpu.capacity),
            "STANDIN_CAPABILITY": str(gpu.card.capability),
            "STANDIN_MULTIPROCESSORS": str(gpu.card.multiprocessors),
            "STANDIN_DEVICES": str(request.gpus),
            "TORCHINDUCTOR_CACHE_DIR": str(workspace.scratch / "inductor"),
            "TRITON_CACHE_DIR": str(workspace.scratch / "kernels"),
        }
        of_this_run = {
            "STANDIN_STRETCHES": str(int(request.stretches)),
            "STANDIN_HEARTBEAT": str(folder / HEARTBEAT_FILE),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }
        if "expandable_segments" in request.changes.names:
            name = "PYTORCH_ALLOC_CONF" if "PYTORCH_ALLOC_CONF" in env else "PYTORCH_CUDA_ALLOC_CONF"
            env[name] = ",".join(filter(None, [env.get(name), "expandable_segments:True"]))
        status = _run(workspace.server(env, folder / OUTPUT_FILE), folder, of_this_run, workspace, tell)
        result, output = Result.load(folder), (folder / OUTPUT_FILE).read_text(errors="replace")
        _show_the_log(output, tell)
        blocked = _what_was_blocked(output, workspace)
        _raise_if_failed(result, status, output, blocked)
        assert result
        discarded = workspace.overlay.changed()[:_MAX_PATHS]
        result.notes += [*blocked, *(Note(NoteKind.DISCARDED_FILE, path) for path in discarded)]
        if not (folder / CAPTURE_FILE).exists():
            return WorkerRun(result, None)
        return WorkerRun(result, codec.decode((folder / CAPTURE_FILE).read_bytes()))


def _show_the_log(output: str, tell: Callable[[str], None]) -> None:
    for line in output.splitlines():
        if line.startswith(debug.PREFIX):
            tell(line)


def _what_was_blocked(output: str, workspace: Workspace) -> list[Note]:
    writes = [*workspace.overlay.refused(), *_refused_in(output, workspace)][:_MAX_PATHS]
    return [*workspace.overlay.journal.blocked(), *(Note(NoteKind.REFUSED_WRITE, write) for write in writes)]


def _raise_if_failed(result: Result | None, status: int, output: str, blocked: list[Note]) -> None:
    advice = sentences(blocked)
    if not result:
        raise ScriptFailed(" ".join([_how_it_died(status), *advice]), output)
    if result.ending == "script failed":
        told = ["the script failed, so there is no plan.", *advice, result.message]
        raise ScriptFailed(" ".join(told).strip(), output)
    if result.ending == "refused":
        raise MemvizError(". ".join([result.message, *advice]))


def _how_it_died(status: int) -> str:
    if status >= 0:
        return f"the script exited with status {status} before the plan was made."
    message = f"the script was killed by {signal.Signals(-status).name} before the plan was made."
    if status == -signal.SIGKILL:
        return f"{message} The host may have run out of memory."
    return message


def _run(server: Server, folder: Path, env: dict[str, str], workspace: Workspace, tell: Callable[[str], None]) -> int:
    if (worker := server.fork(folder, env)) is None:
        return server.process.wait()
    with workspace.running(worker):
        try:
            return watching.wait(server, worker, folder, tell)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker, signal.SIGKILL)  # with its DataLoader's workers


def _refused_in(output: str, workspace: Workspace) -> list[str]:
    """The kernel tells only the program that it refuses. So these are that program's own words, with the path."""
    known = [os.path.basename(path) for path in workspace.overlay.refused()]
    lines = (line.strip() for line in output.splitlines() if _DENIED.search(line))
    return [f'"{line}"' for line in dict.fromkeys(lines) if not any(name in line for name in known)]

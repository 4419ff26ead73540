"""Ends the worker. It exits on the spot, so no `finally`, exit handler or later line of the script runs."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch
from torch import nn

from lightning_memviz.frames import is_installed, is_model_code, package_of
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.plan import ValueRead
from lightning_memviz.plan.protocol import CAPTURE_FILE, Request, Result
from lightning_memviz.plan.worker import device
from lightning_memviz.plan.worker.changes import model as model_changes
from lightning_memviz.plan.worker.communicators import Communicators
from lightning_memviz.plan.worker.cudnn import Cudnn
from lightning_memviz.plan.worker.data.read_ahead import ReadAhead
from lightning_memviz.plan.worker.torch_private.emulation import counter
from lightning_memviz.plan.worker.values.kernels import Kernels
from lightning_memviz.plan.worker.values.shadows import Trust
from lightning_memviz.store import codec

# Such an error is the stand-in's, since no kernel runs that could fail.
_FROM_A_LIBRARY = re.compile(
    r"CUDA (driver |runtime )?error|(CUBLAS|CUDNN)_STATUS|cuDNN Frontend|find an engine|stand-in|\[CUDA\]|NCCL error",
    re.IGNORECASE,
)


class Ending:
    def __init__(self, scratch: Path, request: Request) -> None:
        self._scratch = scratch
        self.request = request
        self.result = Result("planned")
        self.result.notes.lacks_kernels = not device.choose_kernels(
            torch.cuda.get_arch_list(), request.machine.gpu.card.capability
        )
        self._cudnn = Cudnn(has_kernels=not self.result.notes.lacks_kernels)
        self.kernels = Kernels(self._cudnn)
        self.data = ReadAhead(scratch, request, self.result)
        self.data.reads_true_values = lambda: any(
            trust is Trust.REAL and not is_installed(line) for line, trust in self.kernels.reads.items()
        )
        self.capture: Capture | None = None
        self._caught_before, self._has_trained = 0, False
        self._process = os.getpid()
        self.kernels.on_collective = Communicators(request, self.result.notes).note
        self.kernels.on_endless_loop = lambda line: self.refuse(
            f"the loop at {line} waits for a value that kernels compute, so it does not end in a plan"
        )

    def batch_starts(self, stage: str) -> None:
        self.kernels.guesses.clear()
        self.data.batch_starts(stage)

    def training_starts(self, model: nn.Module) -> None:
        if not self._has_trained:
            self._has_trained = True
            model_changes.describe(model, self.result.script)
            model_changes.apply(model, self.request.changes)

    def set_world_size(self, world_size: int) -> None:
        self.result.world_size = world_size

    def work_starts(self, stage: str) -> None:
        """An out-of-memory error that the script has caught by now was its own probing."""
        self.result.notes.stage = stage
        self._caught_before = counter("num_ooms") - self._cudnn.caught

    @property
    def has_run_out(self) -> bool:
        return counter("num_ooms") - self._cudnn.caught > self._caught_before

    def succeed(self) -> NoReturn:
        if self.has_run_out:
            self.result.notes.catches_the_failure = True
            self._exit(Result("out of memory"))
        self._exit(Result("planned"))

    def script_ended(self) -> NoReturn:
        self.refuse("the script ended without calling fit on a Lightning Trainer, or any model outside one")

    def refuse(self, reason: str) -> NoReturn:
        self._exit(Result("refused", reason))

    def fail(self, error: BaseException) -> NoReturn:
        if self.has_run_out:
            if self.capture and self.capture.failures:
                self.result.notes.failed_allocation = self.capture.failures[0].allocation
            self._exit(Result("out of memory"))
        if self.result.notes.last_epoch:
            self._exit(Result("later epoch failed", f"{_summary(error)}{_scripts_line(error)}"))
        if device.unsupported_library() or (isinstance(error, RuntimeError) and _FROM_A_LIBRARY.search(str(error))):
            self._refuse_library(error)
        if cause := _fault_of_the_emulation(error):
            self.refuse(
                f"a plan cannot emulate {cause}{_scripts_line(error)}. The fault is the plan's, and not the script's"
            )
        _show(error)
        guess = self.kernels.last_guess
        hint = f"Kernels compute nothing in a plan, so it had just got a guess at {guess}." if guess else ""
        self._exit(Result("script failed", hint))

    def _refuse_library(self, error: BaseException | None) -> NoReturn:
        what = device.unsupported_library() or f"a CUDA call that ended in {str(error).splitlines()[0]!r}"
        self.refuse(f"a plan cannot emulate {what}, which the script uses{_scripts_line(error)}")

    def _exit(self, ended: Result) -> NoReturn:
        if os.getpid() != self._process:  # a fork of the script's
            os._exit(2)
        if ended.ending != "refused" and device.unsupported_library():  # the script caught the error
            self._refuse_library(None)
        result = self.result
        result.ending, result.message, result.most_reserved = ended.ending, ended.message, device.most_reserved()
        result.notes.retries = counter("num_alloc_retries")
        if self.capture:
            result.has_allocator_settings = self.capture.setup.expandable_segments or counter("max_split_size") > 0
            self._cudnn.describe(result.notes, self.kernels.operators)
            result.notes.reads = list(_reads(self.kernels))
            (self._scratch / CAPTURE_FILE).write_bytes(codec.encode(self.capture))
        result.save(self._scratch)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(0)


def _scripts_line(error: BaseException | None) -> str:
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    lines = [f" at {frame.f_code.co_filename}:{line}" for frame, line in frames if is_model_code(frame)]
    return lines[-1] if lines else ""


def _fault_of_the_emulation(error: BaseException) -> str | None:
    """It arose in our own code, or in a fake process group. torch's checks of the arguments raise other kinds."""
    frame, _ = [*traceback.walk_tb(error.__traceback__)][-1]
    module = str(frame.f_globals.get("__name__"))
    # These pass on the script's own calls, and the public classes check its arguments.
    passes_on = module.endswith(
        (
            ".dispatcher",
            ".kernels",
            ".cudnn",
            ".read_ahead",
            ".arguments",
            ".transformers",
            ".options",
            ".profiler",
            ".saving",
            ".patching",
        )
    )
    is_ours = package_of(frame) == "lightning_memviz" and not passes_on
    in_a_group = module == "torch.distributed.distributed_c10d" and type(error) in (RuntimeError, NotImplementedError)
    is_the_fakes = (in_a_group and "No backend type" not in str(error)) or "backend fake" in str(error).lower()
    return f"a call that ended in {_summary(error)}" if is_ours or is_the_fakes else None


def _summary(error: BaseException) -> str:
    return repr(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")


def _reads(kernels: Kernels) -> Iterator[ValueRead]:
    """The least trusted first."""
    for line, trust in sorted(kernels.reads.items(), key=lambda read: read[1]):
        if trust is Trust.GUESSED:
            yield ValueRead(line, "largest size" if line in kernels.sized else "guess")
        else:
            yield ValueRead(line, "uneven choice" if trust is Trust.ROUTED else "true value")


def _show(error: BaseException) -> None:
    """As Python would have: from the script's first line, and without our frames."""
    if isinstance(error, SystemExit):
        print(error.code if isinstance(error.code, str) else f"It exited with status {error.code}.", file=sys.stderr)
        return
    inner = list(traceback.walk_tb(error.__traceback__))
    outer = reversed(list(traceback.walk_stack(inner[0][0].f_back))) if inner[0][0].f_back else ()
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.extract(
        (frame, line) for frame, line in (*outer, *inner) if not _is_ours(frame.f_globals, package_of(frame))
    )
    sys.stdout.flush()
    print("".join(report.format()), end="", file=sys.stderr)


def _is_ours(names: dict[str, object], package: str) -> bool:
    return package in ("runpy", "lightning_memviz") or names.get("__package__") == __package__

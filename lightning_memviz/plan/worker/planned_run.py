"""One run of the script in a plan. Its frameworks tell it what happens, and have it end the process."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from lightning_memviz import debug, frameworks
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.plan.network import clients
from lightning_memviz.plan.protocol import CAPTURE_FILE, Ending, Request, Result
from lightning_memviz.plan.worker import blame
from lightning_memviz.plan.worker.changes import model as model_changes
from lightning_memviz.plan.worker.data.read_ahead import ReadAhead
from lightning_memviz.plan.worker.emulation import Emulation
from lightning_memviz.plan.worker.stopping import Stopping
from lightning_memviz.store import codec


class PlannedRun:
    """Attributes:
    options: The arguments of the callback that measures it.
    capture: What was measured. Set it before the run ends.
    """

    def __init__(self, scratch: Path, request: Request) -> None:
        self.scratch, self.request = scratch, request
        self.result = Result()
        self.emulation = Emulation(request, self.result, self._refuse_endless_loop)
        self.data = ReadAhead(scratch, request, self.result, self.emulation.reads_true_values)
        self.stopping = Stopping(self.data.has_more_to_train, self._note_seldom_optimizer)
        self.options: dict[str, Any] = {
            "dirpath": str(scratch / "memviz"),
            "trace_steps": Stopping.MAX_STEPS + 1,
            "trace_every_n_steps": None,
            "log_every_n_steps": 1,
            "verbose": False,
        }
        self.capture: Capture | None = None
        self.is_in_a_later_epoch = False
        self._has_trained = False
        self._process = os.getpid()

    def note(self, kind: NoteKind, name: str = "", number: int = 0) -> None:
        note = Note(kind, name, number)
        if note not in self.result.notes:
            self.result.notes.append(note)

    def batch_starts(self, stage: str) -> None:
        self.emulation.batch_starts()
        self.data.batch_starts(stage)

    def training_starts(self, model: nn.Module) -> None:
        if self._has_trained:
            return
        self._has_trained = True
        self.result.script.loop = frameworks.driving_the_loop().name
        model_changes.describe(model, self.result.script)
        model_changes.apply(model, self.request.changes)

    def cut_off(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the script opens no connection at all, and starts no program."""
        return clients.cut_off()

    # ---- Each of these exits on the spot, so no `finally`, exit handler or later line of the script runs.

    def succeed(self) -> NoReturn:
        if self.emulation.has_run_out:
            self.note(NoteKind.CATCHES_THE_FAILURE)
            self._exit("out of memory")
        self._exit("planned")

    def refuse(self, reason: str) -> NoReturn:
        self._exit("refused", reason)

    def fail(self, error: BaseException) -> NoReturn:
        if self.emulation.has_run_out:
            if self.capture and self.capture.failures:
                self.result.failed_allocation = self.capture.failures[0].allocation
            self._exit("out of memory")
        if self.is_in_a_later_epoch:
            self._exit("later epoch failed", blame.summary_with_line(error))
        if reason := blame.fault_of_the_plan(error, self.emulation.unsupported_library):
            self.refuse(reason)
        blame.show(error)
        hint = ""
        if guess := self.emulation.kernels.last_guess:
            hint = f"Kernels compute nothing in a plan, so it had just got a guess at {guess}."
        self._exit("script failed", hint)

    def _refuse_endless_loop(self, line: str) -> NoReturn:
        self.refuse(f"the loop at {line} waits for a value that kernels compute, so it does not end in a plan")

    def _note_seldom_optimizer(self) -> None:
        self.note(NoteKind.SELDOM_OPTIMIZER, number=Stopping.MAX_STEPS)

    def _exit(self, ending: Ending, message: str = "") -> NoReturn:
        if os.getpid() != self._process:  # a fork of the script's
            os._exit(2)
        library = self.emulation.unsupported_library
        if library and ending != "refused":  # the script caught the error
            self.refuse(blame.cannot_emulate(library))
        debug.log("plan", f"the run ends as {ending!r}. {message}")
        self.result.ending, self.result.message = ending, message
        self.emulation.describe(self.result, self.capture)
        if self.capture:
            (self.scratch / CAPTURE_FILE).write_bytes(codec.encode(self.capture))
        self.result.save(self.scratch)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

"""Waits for a process to import torch or a framework, and attaches to it then. Until that, it imports neither."""

import atexit
import contextlib
import os
import sys
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_memviz import debug, patching
from lightning_memviz.attach import settings
from lightning_memviz.frameworks import FRAMEWORKS

if TYPE_CHECKING:
    from lightning_memviz.attach.loop import LoopFollower

EXIT = patching.Target("sys", "exit", "see the error that made the script exit")


class Attachment:
    """A process has one attachment, which its frameworks tell what the script does.

    Args:
        options: The arguments of a callback.
        folder: For a loop with no Trainer, if the options have none.
    """

    current: "Attachment | None" = None

    def __init__(self, options: dict[str, Any], folder: str) -> None:
        self.options, self.folder = options, folder
        self.loop: LoopFollower | None = None
        self._exit_cause: BaseException | None = None

    def install(self) -> None:
        Attachment.current = self
        patching.when_imported("torch", self._attach_to_torch)
        for framework in FRAMEWORKS:
            framework.attach(self)

    def expect_a_trainer(self) -> None:
        """The script has made a Trainer that will get our callback."""
        settings.note(settings.TRAINER)
        if self.loop:
            self.loop.give_way()

    def leave_to_the_script(self) -> None:
        """A callback or a MemoryProfiler is about to measure the job."""
        debug.log("loop", "a callback or a MemoryProfiler measures this job")
        settings.note(settings.MEASURED)
        settings.leave_children_alone()
        if self.loop:
            self.loop.give_way(is_measured=True)

    def update_by_an_engine(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the update of a framework that wraps torch's optimizers in its own."""
        if self.loop:
            return self.loop.update_by_an_engine()
        return contextlib.nullcontext()

    # ---- A plan has its own of these two

    def new_loop(self) -> "LoopFollower":
        from lightning_memviz.attach.loop import LoopFollower

        return LoopFollower(self.options, self.folder)

    def cause_of_an_exit(self, status: object) -> BaseException | None:
        """Hydra and torch's spawn catch the script's error, print it, and exit."""
        _, error, _ = sys.exc_info()
        return error

    # ---- The exit

    def _watch_the_exit(self) -> None:
        # What a thread pool imports cannot be imported once Python has begun to exit, and our report needs it.
        for name in ("thread", "process"):
            import_module(f"concurrent.futures.{name}")
        # This comes before all exit handlers, and a child of multiprocessing runs it too.
        threading._register_atexit(self._at_exit, threads_may_run=True)  # type: ignore[attr-defined]
        atexit.register(self._at_exit)
        patching.before(EXIT, self._note_exit)

    def _attach_to_torch(self) -> None:
        settings.note(settings.TORCH)
        self.loop = self.new_loop()
        self._watch_the_exit()

    def _note_exit(self, status: Any = None) -> None:
        self._exit_cause = None
        if status:
            self._exit_cause = self.cause_of_an_exit(status)

    def _at_exit(self, *, threads_may_run: bool = False) -> None:
        uncaught = getattr(sys, "last_value", None)
        error = uncaught or self._exit_cause
        if not self.loop:
            return
        if threads_may_run and not error and self.loop.may_go_on_in_another_thread:
            return
        self.loop.end(error)
        self.loop = self._exit_cause = None
        if isinstance(uncaught, KeyboardInterrupt):
            # Python ends by SIGINT only if the last string that it ran raised this, and each import runs some.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


def attach_as_asked() -> None:
    """Attaches once, in each Python process under `run`."""
    given = settings.read()
    if not given or Attachment.current:
        return
    Attachment(given.options, given.folder).install()
    atexit.register(_report_if_asked, given)


def _report_if_asked(given: settings.Settings) -> None:
    if os.getpid() == given.process:
        settings.report(given.notes)

"""Waits for a process to import torch or a framework, and attaches to it then. Until that, it imports neither."""

import atexit
import contextlib
import os
import sys
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

import wrapt

from lightning_memviz import patching
from lightning_memviz.attach import deepspeed, lightning, settings
from lightning_memviz.guard import Guard

if TYPE_CHECKING:
    from lightning_memviz.attach.loop import LoopFollower

EXIT = patching.Target("sys", "exit", "see the error that made the script exit")


class Attachment:
    """There is one in a process.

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
        wrapt.register_post_import_hook(Guard().protect(self._attach_to_torch), "torch")
        lightning.attach(self)
        deepspeed.attach(self)

    # ---- `plan` has its own

    def new_loop(self) -> "LoopFollower":
        from lightning_memviz.attach.loop import LoopFollower

        return LoopFollower(self.options, self.folder)

    def callbacks_for(self, callbacks: list[Any]) -> list[Any]:
        """A Trainer's, with ours among them."""
        return lightning.with_our_callback(callbacks, self.options)

    def watch_the_exit(self) -> None:
        # What a thread pool imports cannot be imported once Python has begun to exit, and our report needs it.
        for name in ("thread", "process"):
            import_module(f"concurrent.futures.{name}")
        # This comes before all exit handlers, and a child of multiprocessing runs it too.
        threading._register_atexit(self._at_exit, threads_may_run=True)  # type: ignore[attr-defined]
        atexit.register(self._at_exit)
        patching.before(EXIT, self._note_exit)

    def _note_exit(self, status: Any = None) -> None:
        """Hydra and torch's spawn catch the script's error, print it, and exit."""
        self._exit_cause = sys.exc_info()[1] if status else None

    def _attach_to_torch(self, torch: Any) -> None:
        settings.note(settings.TORCH)
        self.loop = self.new_loop()
        self.watch_the_exit()

    def _at_exit(self, *, threads_may_run: bool = False) -> None:
        error = getattr(sys, "last_value", None) or self._exit_cause
        if not self.loop or (threads_may_run and not error and self.loop.may_go_on_in_another_thread):
            return
        self.loop.end(error)
        self.loop = self._exit_cause = None
        if isinstance(error, KeyboardInterrupt) and error is getattr(sys, "last_value", None):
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

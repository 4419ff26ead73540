"""An outlet sends scalars, tables and the page to one logger, as far as possible without holding up training."""

import threading
from typing import TYPE_CHECKING, Any

from lightning_memviz import loggers
from lightning_memviz.delivery.destination import Destination
from lightning_memviz.guard import Guard

if TYPE_CHECKING:
    from lightning_memviz.loggers.delivery import Delivery

# In mid-run, training waits this long for a logger that may not be thread-safe, and then for its current call to end.
UPLOAD_SECONDS = 0.5
LAST_CALL_SECONDS = 1.5


class LoggerOutlet:
    """A logger that has an adapter takes uploads in the background.

    Any other may not be thread-safe, so the training thread, which also calls it, waits during its upload.
    """

    def __init__(self, logger: Any, guard: Guard) -> None:
        self.logger = logger
        self.destination = Destination(f"log to {type(logger).__name__}", guard)
        self._is_thread_safe = loggers.has_adapter(logger)
        self._needs_training_thread = False
        self._held: Delivery | None = None

    def log_scalars(self, values: dict[str, float], step: int) -> None:
        """Logs the values on the training thread, as Lightning logs its own."""
        if self._is_thread_safe or not self.destination.is_busy:
            self.destination.run_here(lambda: loggers.log_scalars(self.logger, dict(values), step))

    def prepare(self) -> None:
        """Connects the logger on the training thread.

        A logger connects on first use, and two threads must not both do that.
        """
        self.destination.run_here(lambda: loggers.prepare(self.logger))

    def offer(self, delivery: "Delivery") -> None:
        """Starts the upload, or holds it for ``upload_held``. Any thread may call this."""
        if self._is_thread_safe:
            self.destination.submit(lambda: loggers.deliver(self.logger, delivery), "delivery")
        else:
            self._held = delivery

    def upload_held(self, seconds: float = UPLOAD_SECONDS) -> None:
        """Uploads what ``offer`` has held. Call it on the training thread.

        What a slow logger has not taken in that time is left for the end of the run.
        """
        if not self._held:
            return
        out_of_time = threading.Event()
        delivery = self._held._replace(is_cancelled=out_of_time.is_set)
        self._held = None
        if not self._needs_training_thread:
            self.destination.submit(lambda: self._try(delivery), "delivery")
            if not self.destination.wait(seconds):
                out_of_time.set()
                self.destination.wait(LAST_CALL_SECONDS)
                return
        if self._needs_training_thread:
            self.destination.run_here(lambda: loggers.deliver(self.logger, delivery))

    def _try(self, delivery: "Delivery") -> None:
        try:
            loggers.deliver(self.logger, delivery)
        except Exception:  # as an SQLite connection does on any thread but its own
            self._needs_training_thread = True

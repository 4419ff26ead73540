"""The background writer. Each destination has its own thread, so a slow one holds up neither training nor another."""

import threading
from collections.abc import Callable, Hashable

from lightning_memviz import threads
from lightning_memviz.guard import Guard, warn

MAX_WAITING_TASKS = 128
Task = Callable[[], object]


class Destination:
    """Runs tasks in order. After one has failed, it runs no more.

    Args:
        what: Completes the warning "could not ...".
    """

    def __init__(self, what: str, guard: Guard) -> None:
        self._what, self._guard = what, guard
        self.has_failed = False
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, Task] = {}
        self._idle = threading.Event()
        self._idle.set()
        self._error: Exception | None = None  # one that the guard let through, to raise on the training thread

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def submit(self, task: Task, replaces: Hashable = None) -> None:
        """A task that is still waiting under the same key is dropped. In a full queue, so is the oldest."""
        if self.has_failed:
            return
        key = object() if replaces is None else replaces
        with self._lock:
            self._waiting.pop(key, None)
            self._waiting[key] = task
            if len(self._waiting) > MAX_WAITING_TASKS:
                del self._waiting[next(iter(self._waiting))]
            if self.is_busy:
                return
            self._idle.clear()
        try:
            threads.start("memviz-writer", self._work)
        except RuntimeError:  # Python starts no thread once it has begun to exit
            self._work()

    def discard(self, is_needless: Callable[[Hashable], bool]) -> None:
        """Drop the waiting tasks whose key it chooses."""
        with self._lock:
            self._waiting = {key: task for key, task in self._waiting.items() if not is_needless(key)}

    def run_here(self, task: Task) -> None:
        if not self.has_failed:
            succeeded = False
            with self._guard.attempt(self._what):
                task()
                succeeded = True
            self.has_failed |= not succeeded

    def wait(self, seconds: float) -> bool:
        """Whether all tasks were done in that time."""
        is_done = self._idle.wait(max(seconds, 0))
        error, self._error = self._error, None
        if error:
            raise error
        return is_done

    def finish(self, seconds: float) -> None:
        """The last wait. A task that is still running goes on for as long as the process lives."""
        if not self.wait(seconds):
            warn(f"could not {self._what} in time, and will not wait longer.")

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._idle.set()
                    return
                task = self._waiting.pop(next(iter(self._waiting)))
            try:
                self.run_here(task)
            except Exception as error:
                self._error = error

"""A destination writes in the background. Each has its own thread, so a slow one holds up nothing else."""

import threading
from collections.abc import Callable, Hashable

from lightning_memviz import threads
from lightning_memviz.guard import Guard, warn

MAX_WAITING_TASKS = 128  # each task keeps its data alive, so a stuck destination must not collect them without end
Task = Callable[[], object]


class Destination:
    """A destination runs tasks in order. After one has failed, it runs no more.

    Args:
        what: Completes the warning "could not ...".
    """

    def __init__(self, what: str, guard: Guard) -> None:
        self._what = what
        self._guard = guard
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
        """Queues the task. One that still waits under the same key is dropped. In a full queue, so is the oldest."""
        if self.has_failed:
            return
        key = replaces
        if key is None:
            key = object()
        with self._lock:
            self._waiting.pop(key, None)
            self._waiting[key] = task
            if len(self._waiting) > MAX_WAITING_TASKS:
                oldest = next(iter(self._waiting))
                del self._waiting[oldest]
            if self.is_busy:
                return
            self._idle.clear()
        try:
            threads.start("memviz-writer", self._work)
        except RuntimeError:  # Python starts no thread once it has begun to exit
            self._work()

    def discard(self, is_needless: Callable[[Hashable], bool]) -> None:
        """Drops the waiting tasks whose key ``is_needless`` chooses."""
        with self._lock:
            self._waiting = {key: task for key, task in self._waiting.items() if not is_needless(key)}

    def run_here(self, task: Task) -> None:
        if self.has_failed:
            return
        succeeded = False
        with self._guard.attempt(self._what):
            task()
            succeeded = True
        if not succeeded:
            self.has_failed = True

    def wait(self, seconds: float) -> bool:
        """Waits for all tasks, and tells whether they were done in that time."""
        is_done = self._idle.wait(max(seconds, 0))
        error, self._error = self._error, None
        if error:
            raise error
        return is_done

    def finish(self, seconds: float) -> None:
        """Waits for the last time. A task that is still running goes on for as long as the process lives."""
        if not self.wait(seconds):
            warn(f"could not {self._what} in time, and will not wait longer.")

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._idle.set()
                    return
                oldest = next(iter(self._waiting))
                task = self._waiting.pop(oldest)
            try:
                self.run_here(task)
            except Exception as error:
                self._error = error

"""A thread of its own listens for `lightning-memviz trace`. Rank 0 looks in the folder, and tells the others."""

import contextlib
import threading
import time
import weakref

from lightning_memviz import threads
from lightning_memviz.delivery.archive import Archive
from lightning_memviz.store import requests
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.requests import DONE, TraceRequest


class Requests:
    """A request is waiting, then running until its step has been traced, and then answered with the report."""

    def __init__(self, archive: Archive, rank: int) -> None:
        self._archive = archive
        self._rank = rank
        self.is_waiting = False
        self.is_running = False
        self.count = 0  # the same on every rank
        self._unanswered: list[TraceRequest] = []
        self._answering = threading.Lock()
        self._stopped = threading.Event()

    def listen(self) -> None:
        self.stop()
        self._stopped = threading.Event()
        with contextlib.suppress(RuntimeError):  # Python is exiting
            threads.start("memviz-listener", _listen, weakref.ref(self), self._stopped)

    def stop(self) -> None:
        self._stopped.set()

    def begin(self) -> None:
        self.is_waiting = False
        self.is_running = True

    def take(self, *, is_last: bool) -> list[TraceRequest]:
        """Returns the requests that are answered by the report that is about to be made."""
        was_running = self.is_running
        self.is_running = False
        if is_last or (was_running and not self.is_waiting):
            return list(self._unanswered)
        return []

    def answer(self, answered: list[TraceRequest]) -> None:
        with self._answering:
            for request in answered:
                if request in self._unanswered:
                    self._unanswered.remove(request)
                    request.answer(DONE)

    def poll(self) -> None:
        if self._rank:
            self._ask_rank_0()
        elif folder := self._archive.folder:
            self._look_in(folder)

    def _ask_rank_0(self) -> None:
        exchange = self._archive.exchange
        if not exchange:
            return
        count = exchange.requests()
        if count > self.count:
            self.count = count
            self.is_waiting = True

    def _look_in(self, folder: FsPath) -> None:
        with self._answering:
            if new := requests.take_new(folder):
                self._unanswered += new
                self.count += 1
                self.is_waiting = True
                if self._archive.exchange:
                    self._archive.exchange.post_requests(self.count)
            for request in self._unanswered:
                request.answer(str(time.time()))


def _listen(owner: weakref.ref[Requests], stopped: threading.Event) -> None:
    while not stopped.wait(requests.POLL_SECONDS):
        listener = owner()
        if not listener:
            return
        with contextlib.suppress(Exception):  # the storage may be back next time, and the archive reports its faults
            listener.poll()
        del listener  # this thread must not keep it alive while it waits

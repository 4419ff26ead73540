"""The archive keeps one rank's capture safe on disk, and brings all ranks' captures to rank 0."""

import dataclasses
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial

from lightning_memviz.delivery.destination import Destination
from lightning_memviz.delivery.exchange import Announcement, Exchange, RankPayload
from lightning_memviz.delivery.front_end import FrontEnd
from lightning_memviz.guard import Guard
from lightning_memviz.model.capture import Capture, Trace
from lightning_memviz.model.job import DamagedFile, Job
from lightning_memviz.store import codec
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import RankFiles, capture_file, claim, give_up, run_name
from lightning_memviz.store.reader import read_run

WRITING = "write its files"
CLAIM_SECONDS = 3.0  # that rank 0 waits for its folder at the start
ANNOUNCEMENT_SECONDS = 10.0  # that another rank's writer waits to be told of the run
STATE_SECONDS = 60.0  # between saves of the history
# Training waits for a save while storage is fast, so that a process that is killed loses nothing. In all it waits:
FREE_WAIT_SECONDS = 0.5
WAIT_SHARE = 0.001  # of the run, beyond those seconds


class Archive:
    def __init__(self, capture: Capture, guard: Guard) -> None:
        self._capture = capture
        self._guard = guard
        self.files = Destination(WRITING, guard)
        self.exchange: Exchange | None = None
        self._folder: FsPath | None = None
        self._is_shared = False
        self._claimed = threading.Event()
        self._opened = time.monotonic()
        self._state_saved = self._opened
        self._waited = 0.0
        self._unshared: dict[int, bytes] = {}  # the captures of ranks that have another file system
        self._saved_findings: list[object] = []

    @property
    def folder(self) -> FsPath | None:
        """Returns the run's folder, or None if it could not be made. Right after ``open``, this waits for it."""
        deadline = self._opened + ANNOUNCEMENT_SECONDS + CLAIM_SECONDS
        self._claimed.wait(max(deadline - time.monotonic(), 0))
        return self._folder

    def open(self, dirpath: str | None, front_end: FrontEnd) -> None:
        """Rank 0 chooses the folder and tells the others."""
        capture = self._capture
        if capture.world_size > 1:
            store = front_end.key_value_store()
            if store is not None:
                self.exchange = Exchange(store, capture.rank, capture.world_size)
        run = Announcement(capture.run_id, dirpath or self._default_folder(front_end))
        if capture.rank == 0:
            self.files.submit(partial(self._claim, run, dirpath))
            self.files.wait(CLAIM_SECONDS)
            if self.exchange:
                self.exchange.announce(run)
        if capture.world_size > 1 and not self.exchange:
            run = Announcement(*front_end.broadcast(list(run)))
        if capture.rank:
            self.files.submit(partial(self._claim, run, dirpath))

    def save_trace(self, trace: Trace, dropped: Trace | None) -> None:
        if dropped:
            self._save(dropped.index, lambda files, capture: files.drop_trace(dropped))
        self._save(trace.index, lambda files, capture: files.save_trace(capture, trace))
        self.wait_if_fast()

    def save_state(self, *, now: bool = False) -> None:
        """Saves the history and the findings: once in a while, and as soon as there is a new finding."""
        findings: list[object] = [(each.code, each.location) for each in self._capture.findings]
        findings += self._capture.gaps
        is_due = time.monotonic() - self._state_saved > STATE_SECONDS
        if now or is_due or findings != self._saved_findings:
            self._state_saved = time.monotonic()
            self._saved_findings = findings
            self._save("state", RankFiles.save_state)
            self.wait_if_fast()

    def save_whole(self) -> Capture:
        """Returns the copy that is being saved."""
        self.files.discard(lambda key: type(key) is int or key == "state")  # the parts: it has them all
        return self._save("whole", RankFiles.save_whole)

    def write(self, task: Callable[[FsPath], object], replaces: Hashable) -> None:
        def run() -> None:
            if self._folder:
                task(self._folder)

        self.files.submit(run, replaces)

    def discard(self) -> None:
        self.write(lambda folder: give_up(folder, self._capture.rank), "discard")
        self.files.wait(CLAIM_SECONDS)

    def wait_if_fast(self) -> None:
        started = time.monotonic()
        allowed = FREE_WAIT_SECONDS + WAIT_SHARE * (started - self._opened)
        self.files.wait(allowed - self._waited)
        self._waited += time.monotonic() - started

    def send(self, capture: Capture, round_: int) -> None:
        if self.exchange and self._capture.rank:
            is_shared = self.folder is not None and self._is_shared
            data = codec.encode(self._with_run_id(capture))
            self.exchange.send(RankPayload(data, round_, is_shared))

    def gather(self, round_: int, seconds: float) -> None:
        """Waits on rank 0 for the others, that long at most, and saves what came from other file systems."""
        if not self.exchange:
            return
        self.exchange.collect(round_, seconds)
        for rank, payload in list(self.exchange.payloads.items()):
            if not payload.shared:
                self._unshared[rank] = payload.data
        self.write(self._save_other_ranks, "ranks")

    def job(self, own: Capture) -> Job:
        """Returns, on rank 0, the job of every rank that has reported. On any other rank, it has only that one."""
        if own.rank or own.world_size == 1:
            return Job([own], whole=own.rank == 0)
        captures = {0: own}
        if self.exchange:
            for rank, payload in dict(self.exchange.payloads).items():
                captures[rank] = codec.decode(payload.data)
        settled = set(captures)
        if own.finished:  # a rank that was killed may have saved more than it sent
            settled = {rank for rank, capture in captures.items() if capture.finished}
        damaged: list[DamagedFile] = []
        if self._folder and len(settled) < own.world_size and self.files.wait(CLAIM_SECONDS):
            with self._guard.attempt("read the other ranks' files"):
                found, damaged = read_run(self._folder, skip=settled)
                captures.update((each.rank, each) for each in found if each.run_id == own.run_id)
        return Job(list(captures.values()), damaged)

    def _default_folder(self, front_end: FrontEnd) -> str:
        if self._capture.rank:  # it uses this only if rank 0 tells it no folder
            return "memviz"
        return front_end.default_folder()

    def _claim(self, run: Announcement, dirpath: str | None) -> None:
        try:
            if self.exchange and self._capture.rank:
                run = self.exchange.join(ANNOUNCEMENT_SECONDS) or run
            self._capture.run_id = run.run_id
            base = FsPath.of(dirpath or run.folder)
            self._folder, self._is_shared = claim(base, run.run_id, self._capture.rank)
            self._capture.setup.name = run_name(self._folder)
        finally:
            self._claimed.set()

    def _save_other_ranks(self, folder: FsPath) -> None:
        for rank, data in list(self._unshared.items()):
            capture_file(folder, rank).write(data)

    def _save(self, key: Hashable, action: Callable[[RankFiles, Capture], None]) -> Capture:
        self._capture.revision += 1
        copy = self._capture.copy()
        self.write(lambda folder: action(RankFiles(folder, copy.rank), self._with_run_id(copy)), key)
        return copy

    def _with_run_id(self, copy: Capture) -> Capture:
        """Puts in the run's id, since the copy may have been made before this rank was told of the run."""
        return dataclasses.replace(copy, run_id=self._capture.run_id)

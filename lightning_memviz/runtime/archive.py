"""Keeps one rank's capture safe on disk, and brings all ranks' captures to rank 0."""

import time
from collections.abc import Callable

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.model.job import Job
from lightning_memviz.model.run import Capture, Finding, Trace
from lightning_memviz.runtime.exchange import LAST_ROUND, Exchange, RankPayload
from lightning_memviz.runtime.guard import Guard
from lightning_memviz.store import codec
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import RankFiles, capture_file, claim
from lightning_memviz.store.reader import read_run

WRITING = "write its files"
ANNOUNCEMENT_SECONDS = 10.0
STATE_SECONDS = 60.0  # between saves of the history


class Archive:
    def __init__(self, capture: Capture, guard: Guard) -> None:
        self._capture, self._guard = capture, guard
        self.exchange: Exchange | None = None
        self.folder: FsPath | None = None
        self._files: RankFiles | None = None
        self._joined = self._shared = False
        self._dirpath: str | None = None
        self._fallback = "memviz"
        self._state_saved = time.monotonic()
        self._saved_findings: list[tuple[str, str]] = []

    def open(self, dirpath: str | None, adapter: TrainingAdapter) -> None:
        """Rank 0 chooses the folder and tells the others, who join it when they first need it."""
        capture = self._capture
        self._dirpath = dirpath
        self.exchange = Exchange.open(capture.rank, capture.world_size)
        self._fallback = dirpath or (adapter.default_folder() if capture.rank == 0 else self._fallback)
        message = [capture.run_id, self._fallback]
        if capture.rank == 0:
            self._claim(message)
            if self.exchange:
                self.exchange.announce(message)
        if capture.world_size > 1 and not self.exchange:
            self._claim(adapter.broadcast(message))

    def join(self, seconds: float = ANNOUNCEMENT_SECONDS) -> None:
        if not self._joined:
            announced = self.exchange.announcement(seconds) if self.exchange else None
            self._claim(announced or [self._capture.run_id, self._fallback])

    def save_trace(self, trace: Trace, dropped: Trace | None) -> None:
        self._save(lambda files: files.save_trace(self._capture, trace))
        if dropped:
            self._save(lambda files: files.drop_trace(dropped))

    def save_state(self, *, now: bool = False) -> None:
        """The history and findings: once in a while, and as soon as there is a new finding."""
        findings = [(finding.code, finding.location) for finding in self._capture.findings]
        if now or findings != self._saved_findings or time.monotonic() - self._state_saved > STATE_SECONDS:
            self._state_saved, self._saved_findings = time.monotonic(), findings
            self._save(lambda files: files.save_state(self._capture))

    def send_last(self) -> None:
        """Nothing more will come from this rank."""
        self.send(LAST_ROUND)

    def send(self, round_: int) -> None:
        """Save the whole capture, and send it to rank 0."""
        self.join()
        self._capture.revision += 1
        encoded = codec.encode(self._capture)
        self._save(lambda files: files.save_whole(encoded))
        if self.exchange and self._capture.rank:
            self.exchange.send(RankPayload(encoded, round_, self._shared))

    def gather(self, round_: int, seconds: float) -> None:
        """On rank 0: wait that long at most for the others, and save what came from other file systems."""
        if not self.exchange:
            return
        self.exchange.collect(round_, seconds)
        for rank, payload in list(self.exchange.payloads.items()):
            if self.folder and not payload.shared:
                with self._guard.attempt(WRITING):
                    capture_file(self.folder, rank).write(payload.data)

    def job(self) -> Job:
        """On rank 0, every rank that has reported; elsewhere, this one."""
        own = self._capture
        if own.rank or own.world_size == 1:
            return Job([own], whole=not own.rank)
        payloads = dict(self.exchange.payloads) if self.exchange else {}
        captures = {0: own, **{rank: codec.decode(payload.data) for rank, payload in payloads.items()}}
        problems: list[Finding] = []
        # A rank that was killed may have saved more than it sent.
        settled = {rank for rank, capture in captures.items() if not rank or capture.finished or not own.finished}
        if self.folder and len(settled) < own.world_size:
            with self._guard.attempt("read the other ranks' files"):
                found, problems = read_run(self.folder, skip=settled)
                captures.update((each.rank, each) for each in found if each.run_id == own.run_id)
        return Job(list(captures.values()), problems)

    def _claim(self, message: list[str]) -> None:
        if self._joined:
            return
        self._joined = True
        self._capture.run_id = message[0]
        with self._guard.attempt(WRITING):
            base = FsPath.of(message[1] if self._dirpath is None else self._dirpath)
            self.folder, self._shared = claim(base, message[0], self._capture.rank)
            self._files = RankFiles(self.folder, self._capture.rank)

    def _save(self, action: Callable[[RankFiles], None]) -> None:
        self.join()
        if self._files:
            self._capture.revision += 1
            with self._guard.attempt(WRITING):
                action(self._files)

"""A run's folder: choosing it, and saving one rank's capture into it."""

import dataclasses
import itertools
import re
from typing import NamedTuple

from lightning_memviz.model.run import Capture, Trace
from lightning_memviz.store.codec import encode
from lightning_memviz.store.files import FsPath

MARKER = ".memviz-run"
REPORT = "report.html"
LOG = "memory.log"
TABLES = ("batches", "layers", "timeline", "history", "findings")
RANK_ENTRY = re.compile(r"rank(\d+)\.(?:memviz\.json(?:\.gz)?|parts)")
STATE_PART = "state.json.gz"
_OUTPUTS = {MARKER, REPORT, LOG, *(f"{table}.csv" for table in TABLES)}


class Claim(NamedTuple):
    folder: FsPath
    shared: bool  # whether rank 0 sees this folder too


def claim(base: FsPath, run_id: str, rank: int) -> Claim:
    """The first of ``base``, ``base-1``, ``base-2``... that is this run's already, or that holds no run's files."""
    for number in itertools.count():
        folder = FsPath(base.fs, f"{base.path}-{number}") if number else base
        marker = folder / MARKER
        if not any(entry.name in _OUTPUTS or RANK_ENTRY.fullmatch(entry.name) for entry in folder.entries()):
            try:
                marker.create(f"{run_id} {rank}".encode())
            except FileExistsError:
                if not marker.exists():
                    raise  # a file stands where the folder should be
        if marker.exists():
            owner, _, first_rank = marker.read().decode(errors="replace").partition(" ")
            if owner == run_id:
                return Claim(folder, first_rank == "0")
    raise AssertionError("unreachable")


def capture_file(folder: FsPath, rank: int) -> FsPath:
    return folder / f"rank{rank}.memviz.json.gz"


class RankFiles:
    """One rank's capture: a whole file, and the small parts saved since that was last written."""

    def __init__(self, folder: FsPath, rank: int) -> None:
        self._whole = capture_file(folder, rank)
        self._parts = folder / f"rank{rank}.parts"

    def save_trace(self, capture: Capture, trace: Trace) -> None:
        self._part(trace).write(encode(dataclasses.replace(capture, traces=[trace], history=[], points=[])))

    def save_state(self, capture: Capture) -> None:
        (self._parts / STATE_PART).write(encode(dataclasses.replace(capture, traces=[])))

    def drop_trace(self, trace: Trace) -> None:
        self._part(trace).remove()

    def save_whole(self, encoded: bytes) -> None:
        self._whole.write(encoded)
        self._parts.remove()

    def _part(self, trace: Trace) -> FsPath:
        return self._parts / f"trace{trace.index:06d}.json.gz"

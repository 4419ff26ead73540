"""This module chooses a run's folder, and saves one rank's capture into it."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from lightning_memviz.model.capture import Capture, Trace
from lightning_memviz.store.codec import encode
from lightning_memviz.store.files import FsPath

MARKER = ".memviz-run"
REPORT = "report.html"
LOG = "memory.log"
TABLES = ("batches", "layers", "allocations", "timeline", "history", "findings")
RANK_ENTRY = re.compile(r"rank(\d+)\.(?:memviz\.json(?:\.gz)?|parts)")
STATE_PART = "state.json.gz"
_BID = ".memviz-bid-"
_OUTPUTS = {MARKER, REPORT, LOG, *(f"{table}.csv" for table in TABLES)}


class Claim(NamedTuple):
    folder: FsPath
    shared: bool  # whether rank 0 sees this folder too


def claim(base: FsPath, run_id: str, rank: int) -> Claim:
    """Claims the first of ``base``, ``base-1``, ``base-2``... that is this run's already, or holds no run's files."""
    for folder in _candidates(base):
        if not _is_taken(folder, run_id):
            _bid_for(folder, run_id, rank)
        if (folder / MARKER).exists():
            owner, _, first_rank = (folder / MARKER).read().decode(errors="replace").partition(" ")
            if owner == run_id:
                return Claim(folder, first_rank == "0")
    raise AssertionError("unreachable")


def _candidates(base: FsPath) -> Iterator[FsPath]:
    yield base
    stem = base
    if base.is_root:
        stem = base / "memviz"
    for number in itertools.count(1):
        yield FsPath(base.fs, f"{stem.path}-{number}")


def give_up(folder: FsPath, rank: int) -> None:
    """Undoes ``claim``, for a run of one rank that has saved only parts."""
    for name in (f"rank{rank}.parts", MARKER):
        (folder / name).remove()
    if not folder.entries():
        folder.remove()


def _bid_for(folder: FsPath, run_id: str, rank: int) -> None:
    """Leaves a bid, and then marks the folder as this run's if no other job has a bid there.

    An object store cannot create a file only if it is new. Of two jobs that bid at once, at least one sees the other's
    bid or marker, and goes on to the next folder. If both go on, their bids stay, so that a rank which comes later
    goes on too.
    """
    bid = folder / f"{_BID}{run_id}.{rank}"
    bid.write(b"")
    if not _is_taken(folder, run_id):
        (folder / MARKER).write(f"{run_id} {rank}".encode())
    if (folder / MARKER).exists():
        bid.remove()


def _is_taken(folder: FsPath, run_id: str) -> bool:
    names = [entry.name for entry in folder.entries()]
    has_other_bid = any(name.startswith(_BID) and not name.startswith(f"{_BID}{run_id}.") for name in names)
    return has_other_bid or any(name in _OUTPUTS or RANK_ENTRY.fullmatch(name) for name in names)


def run_name(folder: FsPath) -> str:
    """Returns the last two parts of the run's folder, such as ``lightning_logs/version_3``."""
    parts = folder.path.removesuffix("/memviz").strip("/").split("/")
    return "/".join(parts[-2:])


def capture_file(folder: FsPath, rank: int) -> FsPath:
    return folder / f"rank{rank}.memviz.json.gz"


class RankFiles:
    """One rank's capture is stored as a whole file, and the small parts saved since that was last written."""

    def __init__(self, folder: FsPath, rank: int) -> None:
        self._whole = capture_file(folder, rank)
        self._parts = folder / f"rank{rank}.parts"

    def save_trace(self, capture: Capture, trace: Trace) -> None:
        self._part(trace).write(encode(dataclasses.replace(capture, traces=[trace], history=[], points=[])))

    def save_state(self, capture: Capture) -> None:
        (self._parts / STATE_PART).write(encode(dataclasses.replace(capture, traces=[])))

    def drop_trace(self, trace: Trace) -> None:
        self._part(trace).remove()

    def save_whole(self, capture: Capture) -> None:
        self._whole.write(encode(capture))
        self._parts.remove()

    def _part(self, trace: Trace) -> FsPath:
        return self._parts / f"trace{trace.index:06d}.json.gz"

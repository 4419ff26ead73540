"""This module finds a run's folder, and reads every rank's capture from it."""

import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.capture import Capture, Point, Sample, Trace
from lightning_memviz.model.job import DamagedFile
from lightning_memviz.store import integrity
from lightning_memviz.store.codec import from_document
from lightning_memviz.store.files import FsPath, read_document
from lightning_memviz.store.folder import MARKER, RANK_ENTRY

MAX_SEARCH_DEPTH = 4  # so that a search does not walk through a whole tree of data
_MANY_FILES = 16  # fewer are not worth a pool of threads
_THREADS = 3
_ATTEMPTS = 3  # a job writes its whole file only every few seconds
_DEEPEST = 16  # links may form a loop


def runs_in(parent: FsPath, *, every: bool = False) -> list[FsPath]:
    """Returns ``parent`` if it holds a run, and else the runs below it. The one that started last comes last.

    With ``every``, it also returns those that lie deep, and those that were killed before they saved anything.
    """
    depth = _DEEPEST if every else MAX_SEARCH_DEPTH
    runs = list(_runs(parent, depth, with_empty=every))
    if len(runs) > 1:  # sorting reads a file of each run
        runs.sort(key=_started)
    return runs


def read_run(folder: FsPath, skip: Container[int] = ()) -> tuple[list[Capture], list[DamagedFile]]:
    """Returns each rank's capture, and each file that could not be read."""
    parts: dict[int, list[Capture]] = defaultdict(list)
    damaged = []
    run_ids = set()
    for rank, found in _read_ranks(folder, skip):
        if isinstance(found, str):
            damaged.append(DamagedFile(rank, found))
        else:
            parts[found.rank].append(found)
            run_ids.add(found.run_id)
    if len(run_ids) > 1:
        raise MemvizError(f"{folder}: holds captures from different runs")
    return [_join(parts[rank]) for rank in sorted(parts)], damaged


def _read_ranks(folder: FsPath, skip: Container[int]) -> list[tuple[int, Capture | str]]:
    """A running job may put a rank's parts into its whole file meanwhile. Those that vanish are then read there."""
    for _ in range(_ATTEMPTS):
        files = [(rank, file) for rank, file in _capture_files(folder) if rank not in skip]
        results = _read_all([file for _, file in files])
        read = list(zip(files, results, strict=True))
        if all(file.exists() for (_, file), found in read if isinstance(found, str)):
            break
    return [(rank, found) for (rank, _), found in read]


def read_capture(file: FsPath) -> Capture:
    document = read_document(file)
    try:
        capture = from_document(document)
        integrity.check(capture)
    except MemvizError as error:
        raise MemvizError(f"{file}: {error}") from error
    return capture


def _read_all(files: list[FsPath]) -> list[Capture | str]:
    """Returns each capture, or what is wrong with it. Other threads go on while one unzips or waits for the storage."""

    def read(file: FsPath) -> Capture | str:
        try:
            return read_capture(file)
        except MemvizError as error:
            return str(error)

    # A job's own report is made on another thread, and a pool would take more of the training's time.
    if len(files) >= _MANY_FILES and threading.current_thread() is threading.main_thread():
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_THREADS) as pool:  # as when Python is exiting
            return list(pool.map(read, files))
    return list(map(read, files))


def _join(parts: list[Capture]) -> Capture:
    """Joins the files of one rank. A later revision replaces what an earlier one has."""
    parts.sort(key=lambda part: part.revision)
    traces: dict[int, Trace] = {}
    history: list[Sample] = []
    points: list[Point] = []
    for part in parts:
        traces.update((trace.index, trace) for trace in part.traces)
        history = part.history or history
        points = part.points or points
    in_order = [traces[index] for index in sorted(traces)]
    return dataclasses.replace(parts[-1], traces=in_order, history=history, points=points)


def _capture_files(folder: FsPath) -> Iterator[tuple[int, FsPath]]:
    for entry in folder.entries():
        match = RANK_ENTRY.fullmatch(entry.name)
        if not match:
            continue
        files = [entry]
        if entry.name.endswith(".parts"):
            files = entry.entries()
        for file in files:
            if not file.name.startswith("."):
                yield int(match[1]), file


def _runs(folder: FsPath, depth: int, *, with_empty: bool) -> Iterator[FsPath]:
    try:
        entries = folder.entries()
    except PermissionError:
        return
    names = [entry.name for entry in entries]
    has_captures = any(RANK_ENTRY.fullmatch(name) for name in names)
    if has_captures or (with_empty and MARKER in names):
        yield folder
    elif depth:
        for entry in entries:
            if not entry.name.startswith(".") and entry.is_folder():
                yield from _runs(entry, depth - 1, with_empty=with_empty)


def _started(folder: FsPath) -> str:
    """Returns a text that begins with the run's id.

    An id begins with the start time, which survives copying as the times of files do not.
    """
    marker = folder / MARKER
    if marker.exists():
        return marker.read().decode(errors="replace")
    for _, file in _capture_files(folder):
        try:
            return from_document(read_document(file)).run_id
        except MemvizError:
            continue
    return ""

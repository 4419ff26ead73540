"""This module opens the job that a path names."""

import os

from lightning_memviz.errors import MemvizError
from lightning_memviz.findings import missing_ranks, out_of_memory
from lightning_memviz.model.job import Job
from lightning_memviz.replay.importers import profiler_trace, snapshot
from lightning_memviz.report.sentences import message_of
from lightning_memviz.store import codec, integrity
from lightning_memviz.store.files import FsPath, read_document
from lightning_memviz.store.reader import read_run, runs_in


def open_job(path: str | os.PathLike[str]) -> tuple[Job, FsPath]:
    """Returns the job, and where it was found. That is below ``path``, if it is a parent of runs."""
    source = FsPath.of(path)
    try:
        if not source.exists():
            raise MemvizError(f"{source}: no such file or folder")
        if source.is_folder():
            return _from_folder(source)
        return _from_file(source), source
    except OSError as error:
        raise MemvizError(f"{source}: {error.strerror or error}") from error
    except MemoryError:
        pass  # leaving this clause frees what had been read
    raise MemvizError(f"{source}: there is not enough host memory to read it")


def every_run(path: str) -> list[FsPath]:
    source = FsPath.of(path)
    if source.is_folder():
        return _runs_below(source, every=True)
    return [source]


def _runs_below(source: FsPath, *, every: bool = False) -> list[FsPath]:
    runs = runs_in(source, every=every)
    if not runs:
        raise MemvizError(f"{source}: no memviz capture in or below this folder")
    return runs


def _from_folder(source: FsPath) -> tuple[Job, FsPath]:
    folder = _runs_below(source)[-1]
    captures, damaged = read_run(folder)
    if captures:
        return Job(captures, damaged), folder
    if damaged:
        raise MemvizError(message_of(missing_ranks.of_file(damaged[0])).text)
    raise MemvizError(f"{folder}: the run saved nothing")


def _from_file(source: FsPath) -> Job:
    document = read_document(source)
    try:
        if profiler_trace.is_trace(document):
            capture = profiler_trace.to_capture(document, source.name)
        elif snapshot.is_snapshot(document):
            capture, failures = snapshot.to_capture(document, source.name)
            capture.failures = [out_of_memory.of_snapshot(capture, each) for each in failures]
        else:
            capture = codec.from_document(document)
        integrity.check(capture)
    except MemvizError as error:
        raise MemvizError(f"{source}: {error}") from error
    return Job([capture], whole=False)

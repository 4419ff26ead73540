"""From a path to a job."""

import os

from lightning_memviz.analysis import chrome, integrity, snapshot
from lightning_memviz.analysis.job import Job
from lightning_memviz.errors import MemvizError
from lightning_memviz.store import codec
from lightning_memviz.store.files import Place, read_document
from lightning_memviz.store.reader import newest_run, read_run


def open_job(path: str | os.PathLike[str]) -> tuple[Job, Place]:
    """The job, and where it was found: below ``path``, if that is a parent of runs."""
    place = Place.of(path)
    try:
        if not place.exists():
            raise MemvizError(f"{place}: no such file or folder")
        return _from_folder(place) if place.is_folder() else (_from_file(place), place)
    except OSError as error:
        raise MemvizError(f"{place}: {error.strerror or error}") from error


def _from_folder(place: Place) -> tuple[Job, Place]:
    folder = newest_run(place)
    if folder is None:
        raise MemvizError(f"{place}: no memviz capture in or below this folder")
    captures, problems = read_run(folder, integrity.check)
    if not captures:
        raise MemvizError(problems[0].message if problems else f"{folder}: the run saved nothing")
    return Job(captures, problems), folder


def _from_file(place: Place) -> Job:
    document = read_document(place)
    try:
        if chrome.is_trace(document):
            capture = chrome.to_capture(document, place.name)
        elif snapshot.is_snapshot(document):
            capture = snapshot.to_capture(document, place.name)
        else:
            capture = codec.from_document(document)
        integrity.check(capture)
    except MemvizError as error:
        raise MemvizError(f"{place}: {error}") from error
    return Job([capture], whole=False)

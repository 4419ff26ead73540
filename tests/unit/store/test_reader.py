"""Reading the captures of many ranks."""

import dataclasses
import subprocess
import sys

from helpers.tables import Row, capture_of, table

from lightning_memviz.model.capture import Capture
from lightning_memviz.store import reader
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import RankFiles, claim

AT_EXIT = """
import atexit, sys
from lightning_memviz.store import files, reader
atexit.register(lambda: print(len(reader.read_run(files.FsPath.of(sys.argv[1]))[0])))
"""


def test_many_ranks_are_read_while_python_exits(tmp_path):
    capture = Capture.new(0, 20)
    folder = claim(FsPath.of(tmp_path), capture.run_id, 0).folder
    for rank in range(20):
        RankFiles(folder, rank).save_whole(dataclasses.replace(capture, rank=rank))
    assert subprocess.check_output([sys.executable, "-c", AT_EXIT, folder.path], text=True) == "20\n"


def test_parts_that_a_running_job_puts_into_its_whole_file_are_not_lost(tmp_path, monkeypatch):
    capture = capture_of(table("forward", Row(1, "parameters")))
    files = RankFiles(FsPath.of(tmp_path), 0)
    files.save_trace(capture, capture.traces[0])
    read_document = reader.read_document

    def read_after_a_save(file):
        files.save_whole(capture)
        return read_document(file)

    monkeypatch.setattr(reader, "read_document", read_after_a_save)
    (found,), damaged = reader.read_run(FsPath.of(tmp_path))
    assert found.traces == capture.traces and not damaged

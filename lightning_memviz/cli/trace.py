"""The command `trace` has a running job trace its next step."""

import time
from argparse import Namespace

from lightning_memviz.cli.output import show
from lightning_memviz.errors import MemvizError
from lightning_memviz.loading import every_run, open_job
from lightning_memviz.model.job import TracedBatch
from lightning_memviz.model.units import format_size
from lightning_memviz.report import text
from lightning_memviz.report.sentences import messages
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import REPORT
from lightning_memviz.store.requests import DONE, TraceRequest

SILENT_SECONDS = 15.0  # a job that is alive says so every few seconds, even in the middle of a step


def trace(arguments: Namespace) -> int:
    if not FsPath.of(arguments.run).is_folder():
        raise MemvizError(f"{arguments.run}: no such folder")
    folder = every_run(arguments.run)[-1]
    request = TraceRequest.send(folder)
    if arguments.no_wait:
        show(f"Asked the job that writes to {folder} to trace its next step.")
        return 0
    try:
        _wait(request)
    finally:
        request.remove()
    job, _ = open_job(str(folder))
    own = [each for each in job.batches if each.rank == 0 and each.table.device == each.capture.setup.device]
    if own:
        show(f"{_about_the_latest(own[-1])}. Of the whole run:")
    show(text.summary(job, messages(job), str(folder / REPORT)))
    return 0


def _about_the_latest(batch: TracedBatch) -> str:
    position = batch.trace.position
    sentence = f"The latest trace is of {position.stage} step {position.step}"
    if batch.peak is not None:
        sentence += f", with a peak of {format_size(batch.peak)} on rank 0"
    return sentence


def _wait(request: TraceRequest) -> None:
    last_answer = ""
    heard_at = time.monotonic()
    while True:
        answer = request.read_answer()
        if answer == DONE:
            return
        if answer != last_answer:
            last_answer = answer
            heard_at = time.monotonic()
        if time.monotonic() - heard_at > SILENT_SECONDS:
            if last_answer:
                raise MemvizError(f"{request.run}: the job has stopped answering")
            raise MemvizError(f"{request.run}: no job answers. It may have ended")
        time.sleep(0.25)

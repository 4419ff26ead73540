"""The command `trace`."""

import time
from argparse import Namespace

from lightning_memviz.cli.output import show
from lightning_memviz.errors import MemvizError
from lightning_memviz.loading import every_run, open_job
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
    if own := [each for each in job.batches if not each.rank and each.table.device == each.capture.setup.device]:
        position, peak = own[-1].trace.position, own[-1].peak
        figure = "" if peak is None else f", with a peak of {format_size(peak)} on rank 0"
        show(f"The latest trace is of {position.stage} step {position.step}{figure}. Of the whole run:")
    show(text.summary(job, messages(job), str(folder / REPORT)))
    return 0


def _wait(request: TraceRequest) -> None:
    last, heard = "", time.monotonic()
    while (answer := request.read_answer()) != DONE:
        if answer != last:
            last, heard = answer, time.monotonic()
        if time.monotonic() - heard > SILENT_SECONDS:
            cause = "the job has stopped answering" if last else "no job answers. It may have ended"
            raise MemvizError(f"{request.run}: {cause}")
        time.sleep(0.25)

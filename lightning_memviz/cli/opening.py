"""This module opens the runs that a command is given."""

import sys
from argparse import Namespace

from lightning_memviz.cli.output import show
from lightning_memviz.findings import missing_ranks
from lightning_memviz.loading import open_job
from lightning_memviz.model.job import Job
from lightning_memviz.model.units import printable
from lightning_memviz.report.sentences import message_of
from lightning_memviz.store.files import FsPath


def open_run(path: str, arguments: Namespace) -> tuple[Job, FsPath]:
    job, source = open_job(path)
    if source.path != FsPath.of(path).path:
        stream = sys.stderr if arguments.json else sys.stdout
        show(f"Reading the newest run, {printable(str(source))}", stream)
    return job, source


def warn_of_damage(job: Job) -> None:
    for problem in missing_ranks.find(job):
        show(printable(message_of(problem).text), sys.stderr)

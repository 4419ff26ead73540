"""Ranks that sent nothing, or that stopped reporting before the others."""

from collections.abc import Iterator

from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import NOT_MEASURED
from lightning_memviz.model.run import Finding
from lightning_memviz.model.units import format_ranks


def find(job: Job) -> Iterator[Finding]:
    if not job.whole or job.plan:
        return
    absent = set(range(job.world_size)) - {capture.rank for capture in job.captures}
    absent -= {problem.rank for problem in job.problems}
    unfinished = {capture.rank for capture in job.captures if not capture.finished}
    if len(unfinished) == len(job.captures):
        unfinished = set()
    for ranks, what in ((absent, "No capture came from {}."), (unfinished, "Only an earlier capture came from {}.")):
        if ranks:
            only = min(ranks) if len(ranks) == 1 else None
            yield Finding(NOT_MEASURED, only, format_ranks(ranks), None, what.format(format_ranks(ranks)))

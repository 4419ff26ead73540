"""A change becomes a finding if it saves enough by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_memviz import changes
from lightning_memviz.changes.replaying import MIN_SHARE, Saving, saving
from lightning_memviz.model.findings import Finding
from lightning_memviz.model.job import Job


@dataclass(frozen=True)
class Advice:
    change: changes.Change
    saving: Saving
    framework: str


def find(job: Job) -> Iterator[Finding]:
    for change in changes.replayable(job):
        saved = saving(job, change)
        if saved.size >= max(change.least_saving, MIN_SHARE * saved.peak):
            advice = Advice(change, saved, job.captures[0].setup.framework)
            yield Finding(change.code, saved.rank, change.location, saved.size, advice)

"""Where a run ran out of memory, as its post-mortem says."""

import re
from typing import NamedTuple

from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import OOM, PHASES


class Failure(NamedTuple):
    rank: int
    sentence: str  # where, and asking for how much
    layer: str
    phase: str | None
    stage: str | None
    step: int | None

    @classmethod
    def of(cls, job: Job) -> "Failure | None":
        for capture in job.captures:
            for finding in (each for each in capture.findings if each.code == OOM):
                sentence = finding.message.partition("\n")[0]
                phase = next((each for each in PHASES if f" during {each}" in sentence), None)
                batch = re.search(r"^Stage (\w+), step (\d{1,18})", finding.message, re.MULTILINE)
                stage, step = (batch[1], int(batch[2])) if batch else (None, None)
                return cls(
                    capture.rank, sentence, "" if finding.location == phase else finding.location, phase, stage, step
                )
        return None

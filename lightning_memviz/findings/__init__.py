"""Pure rules, from what was recorded to findings. They measure nothing and write no sentence."""

from collections.abc import Iterator

from lightning_memviz.findings import (
    fragmentation,
    fsdp_single_unit,
    large_share,
    missing_ranks,
    queued_batches,
    rank_imbalance,
    savings,
    wrong_device,
)
from lightning_memviz.findings.failed_batch import until_the_failure
from lightning_memviz.model.capture import Capture
from lightning_memviz.model.failure import Failure
from lightning_memviz.model.findings import Finding
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import ALARMS, GARBAGE, LEAK, NO_OWNER, NOT_MEASURED, OOM, PILE_UP

_RULES = (fragmentation, fsdp_single_unit, rank_imbalance, wrong_device, queued_batches, missing_ranks)


def of_failure(failure: Failure) -> Finding:
    failed = failure.allocation
    return Finding(OOM, failure.rank, failed.layer or failed.phase, failed.size, failure)


def _recorded(capture: Capture) -> Iterator[Finding]:
    yield from map(of_failure, capture.failures)
    yield from capture.findings
    is_explained = any(each.code in (LEAK, PILE_UP, GARBAGE) for each in capture.findings)
    gaps = (gap for gap in capture.gaps if not (is_explained and gap.location == NO_OWNER))
    yield from (Finding(NOT_MEASURED, capture.rank, gap.location, None, gap) for gap in gaps)


def diagnose(job: Job) -> list[Finding]:
    """An out-of-memory first, then what grows, then the rest by bytes, and last what was not measured."""
    found = [finding for capture in job.captures for finding in _recorded(capture)]
    growing = [f"{each.location}." for each in found if each.code in (LEAK, PILE_UP)]
    for saving in savings.find(until_the_failure(job) or job):
        if not any(path.endswith(f".{saving.location}.") for path in growing):  # otherwise its cure is said there
            found.append(saving)
    found += [finding for rule in _RULES for finding in rule.find(job)]
    found += large_share.find(job, found.copy())
    return sorted(
        found,
        key=lambda each: (each.code != OOM, each.code not in ALARMS, each.code == NOT_MEASURED, -(each.bytes or 0)),
    )

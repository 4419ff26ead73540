"""Diagnoses: those that the live run made, and one small rule for each that a capture can show."""

from lightning_memviz.findings import (
    activations_dominate,
    ddp_bucket_copy,
    fragmentation,
    fsdp_single_unit,
    missing_ranks,
    optimizer_temporaries,
    oversized_buckets,
    rank_imbalance,
    stale_gradients,
)
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import NOT_MEASURED, OOM
from lightning_memviz.model.run import Finding

_RULES = (
    stale_gradients,
    optimizer_temporaries,
    activations_dominate,
    ddp_bucket_copy,
    oversized_buckets,
    fragmentation,
    fsdp_single_unit,
    rank_imbalance,
    missing_ranks,
)


def diagnose(job: Job) -> list[Finding]:
    """An out-of-memory first, then by bytes, and last what was not measured."""
    found = [finding for capture in job.captures for finding in capture.findings]
    found += job.problems
    found += [finding for rule in _RULES for finding in rule.find(job)]
    return sorted(found, key=lambda each: (each.code != OOM, each.code == NOT_MEASURED, -(each.bytes or 0)))

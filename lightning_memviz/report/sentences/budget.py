"""The steps to a budget, and the way to fit for a job that does not."""

from collections.abc import Iterator

from lightning_memviz.findings.budget import Budget
from lightning_memviz.findings.failed_batch import until_the_failure
from lightning_memviz.findings.what_if import Remedy
from lightning_memviz.model.job import Job
from lightning_memviz.model.units import format_size, printable
from lightning_memviz.report.sentences import savings
from lightning_memviz.report.sentences.failure import what_failed


def budget(job: Job, way: Budget) -> str:
    goal, peak = format_size(way.budget_bytes), format_size(way.peak_bytes)
    lines = [f"To go from {peak} to {goal}. Each peak is with the changes before it, found by replay:"]
    if not way.steps:
        lines = [f"The peak of {peak} is within the budget of {goal}."] if way.is_reached else []
    lines += _steps(way, judges=False)
    if job.peak_bytes and job.peak_bytes > way.peak_bytes:
        lines.append(f"That is for the steady, traced batches. The run's peak was {format_size(job.peak_bytes)}.")
    return "\n".join(lines)


def where_it_would_fail(job: Job) -> list[str]:
    failed = job.plan and job.plan.failed_allocation
    return [printable(f"Where it would fail: {what_failed(failed)}")] if failed else []


def way_to_fit(job: Job, way: Budget) -> Iterator[str]:
    """Its lines."""
    goal, peak, plan = format_size(way.budget_bytes), format_size(way.peak_bytes), job.plan
    setup = job.captures[0].setup
    if job.failure:
        lacking = format_size(way.peak_bytes - way.budget_bytes)
        whose = "With it, this batch's peak would be" if until_the_failure(job) else "In the traced batches it is"
        yield f"The way to fit: to get past that allocation, the peak must fall by {lacking}. {whose} {peak}."
    elif way.peak_bytes > way.budget_bytes:
        yield f"The way to fit: the peak must fall from {peak} to {goal}, which is what this card has for tensors."
    else:
        yield f"The way to fit: the tensors of a batch take {peak}, and this card has {goal} for them."
    yield from _steps(way, judges=True)
    if plan and job.untraced_peak:
        yield f"That is for the batches. The run needs {format_size(job.untraced_peak.size)} {job.untraced_peak.when}."
    unused = plan.reserved_bytes - (job.peak_bytes or 0) if plan else 0
    if way.floor_bytes <= way.budget_bytes < way.floor_bytes + unused:
        cure = savings.against_fragmentation(expandable_segments=setup.expandable_segments)
        yield f"torch also needs {format_size(unused)} that it has reserved and cannot use. {cure}"
    if job.failure and not plan:
        yield "The rest of the batch may need more. `lightning-memviz plan --fix` plans changes for the whole step."
    elif plan and not plan.fix:
        yield "`lightning-memviz plan --fix` finds changes that fit, and gives their code."


def would_have_done(way: Budget) -> str:
    cause, _ = savings.cause_and_advice(way.steps[0].remedy.details)
    return f"{cause} This would have been enough for that allocation: {' '.join(advice(each) for each, _ in way.steps)}"


def whether_enough(saving: int, way: Budget) -> str:
    short = way.peak_bytes - way.budget_bytes - saving
    return f"That alone is not enough: it leaves {format_size(short)} too much." if short > 0 else "That is enough."


def advice(remedy: Remedy) -> str:
    return savings.cause_and_advice(remedy.details)[1]


def _steps(way: Budget, *, judges: bool) -> Iterator[str]:
    for number, (remedy, size) in enumerate(way.steps, 1):
        where = f" in {remedy.location}" if remedy.location else ""
        verdict = " That is enough." if size <= way.budget_bytes else " That is not enough yet."
        step = printable(f"{remedy.code}{where}: {advice(remedy)}")
        yield f"  {number}. {format_size(size):>10}  {step}{verdict if judges else ''}"
    if not way.is_reached:
        yield (
            f"No change that can be replayed reaches {format_size(way.budget_bytes)}: the floor is "
            f"{format_size(way.floor_bytes)}. "
            f"Weights, gradients and the optimizer's state alone take {format_size(way.state_bytes)}."
        )
    if way.estimates:
        yield "Each of these would lower it further. They are estimates, from arithmetic alone:"
    for larger, size in way.estimates:
        enough = " That would be enough." if size <= way.budget_bytes else " That would not be enough." * judges
        yield f"  about {format_size(size):>10}  {savings.larger_change(larger)}{enough}"

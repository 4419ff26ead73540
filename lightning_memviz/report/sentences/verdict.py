"""A plan's verdict, in one line."""

from collections.abc import Iterator

from lightning_memviz.model.capture import Capture
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.notes import NoteKind
from lightning_memviz.model.plan import Plan, ValueSearch
from lightning_memviz.model.units import format_size, printable
from lightning_memviz.report.sentences.notes import not_planned
from lightning_memviz.report.sentences.plan import data_name, outside_torch, share_read, varies_unseen


def plan_outcome(capture: Capture) -> str:
    plan, capacity = capture.setup.plan, capture.setup.capacity_bytes or 0
    assert plan
    spare = capacity - plan.allowance_bytes - plan.reserved_bytes
    if plan.verdict == "tight":
        return f"is tight, with at most {format_size(spare)} to spare"
    if plan.fits:
        return f"fits, with {format_size(spare)} to spare"
    return f"does not fit, short by {format_size(-spare)}" if spare < 0 else "does not fit"


def plan_verdict(job: Job) -> str | None:
    if not (plan := job.plan):
        return None
    capture, count = job.captures[0], f"each of {job.world_size:,} x " if job.world_size > 1 else "one "
    card = f"{plan.gpu} of {format_size(capture.setup.capacity_bytes or 0)}"
    stages = {trace.position.stage for trace in capture.traces}
    what = f"{min(stages)} alone, without training," if stages and TRAIN not in stages else "the job"
    found = [_search(plan.search)] if plan.search else []
    verdict = f"Plan: {what} {plan_outcome(capture)}, on {count}{card}."
    return printable(" ".join([*found, verdict, *_grounds(job, plan)]))


def _search(search: ValueSearch) -> str:
    low, high, largest = search.low, search.high, search.largest
    if largest is None:
        return f"No value from {low} to {high} fits. With {low}:"
    return f"The largest value that fits is {largest}{', the top of the range' if largest == high else ''}."


def how_it_was_found(search: ValueSearch) -> str:
    shown = search.low if search.largest is None else search.largest
    plans = f"{search.plans} plan{'s' * (search.plans != 1)}"
    return f"--largest searched from {search.low} to {search.high}, in {plans}. This page is the plan with {shown}."


def _grounds(job: Job, plan: Plan) -> Iterator[str]:
    if plan.is_verbatim:
        return
    if plan.has_note(NoteKind.LACKS_KERNELS):
        yield "But the installed torch has no kernels for this card."
    if plan.verdict == "tight":
        low, high = format_size(plan.allowance_bytes), format_size(plan.safe_allowance_bytes)
        yield f"It fits with {low} for {outside_torch(plan)}, but not with {high}."
    if job.untraced_peak:
        yield f"The peak came {job.untraced_peak.when}."
    elif job.deciding and (position := job.deciding.trace.position).shapes:
        yield f"It rests on a {data_name(position.stage)} batch of {position.shapes_text}."
    for scan in plan.scans:
        if scan.shapes_vary and not scan.is_whole:
            yield f"Shapes vary, and the scan covers only {share_read(scan)}."
    if left := list(_not_planned(job, plan)):
        yield f"Not planned: {'; '.join(left)}."


def _not_planned(job: Job, plan: Plan) -> Iterator[str]:
    if varies_unseen(job.captures[0], plan):
        yield "later batches, whose shapes vary"
    if any(scan.has_failed for scan in plan.scans):
        yield "data that the scan could not read"
    yield from not_planned(plan.notes)

"""These sentences give a plan's verdict, in one line."""

from collections.abc import Iterator

from lightning_memviz.model.capture import Capture
from lightning_memviz.model.job import Job
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.notes import NoteKind
from lightning_memviz.model.plan import Plan, ValueSearch
from lightning_memviz.model.units import count_of, format_size, printable
from lightning_memviz.report.sentences.notes import not_planned
from lightning_memviz.report.sentences.plan import data_name, outside_torch, share_read, varies_unseen


def plan_outcome(capture: Capture) -> str:
    plan = capture.setup.plan
    assert plan
    capacity = capture.setup.capacity_bytes or 0
    spare = capacity - plan.allowance_bytes - plan.reserved_bytes
    if plan.verdict == "tight":
        return f"is tight, with at most {format_size(spare)} to spare"
    if plan.fits:
        return f"fits, with {format_size(spare)} to spare"
    if spare < 0:
        return f"does not fit, short by {format_size(-spare)}"
    return "does not fit"


def plan_verdict(job: Job) -> str | None:
    plan = job.plan
    if not plan:
        return None
    capture = job.captures[0]
    sentences = []
    if plan.search:
        sentences.append(_search(plan.search))
    sentences.append(f"Plan: {_what_was_planned(capture)} {plan_outcome(capture)}, on {_cards(job, plan)}.")
    sentences += _grounds(job, plan)
    return printable(" ".join(sentences))


def _what_was_planned(capture: Capture) -> str:
    stages = {trace.position.stage for trace in capture.traces}
    if stages and TRAIN not in stages:
        return f"{min(stages)} alone, without training,"
    return "the job"


def _cards(job: Job, plan: Plan) -> str:
    card = f"{plan.gpu} of {format_size(job.captures[0].setup.capacity_bytes or 0)}"
    if job.world_size > 1:
        return f"each of {job.world_size:,} x {card}"
    return f"one {card}"


def _search(search: ValueSearch) -> str:
    if search.largest is None:
        return f"No value from {search.low} to {search.high} fits. With {search.low}:"
    if search.largest == search.high:
        return f"The largest value that fits is {search.largest}, the top of the range."
    return f"The largest value that fits is {search.largest}."


def how_it_was_found(search: ValueSearch) -> str:
    shown = search.largest
    if shown is None:
        shown = search.low
    plans = count_of(search.plans, "plan")
    return f"--largest searched from {search.low} to {search.high}, in {plans}. This page is the plan with {shown}."


def _grounds(job: Job, plan: Plan) -> Iterator[str]:
    if plan.is_verbatim:
        return
    if plan.has_note(NoteKind.LACKS_KERNELS):
        yield "But the installed torch has no kernels for this card."
    if plan.verdict == "tight":
        low = format_size(plan.allowance_bytes)
        high = format_size(plan.safe_allowance_bytes)
        yield f"It fits with {low} for {outside_torch(plan)}, but not with {high}."
    if job.untraced_peak:
        yield f"The peak came {job.untraced_peak.when}."
    elif job.deciding and job.deciding.trace.position.shapes:
        position = job.deciding.trace.position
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

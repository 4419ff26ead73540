"""These sentences say what a plan could not know."""

from collections.abc import Iterator

from lightning_memviz.model.capture import Capture
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.notes import NoteKind, of_kind
from lightning_memviz.model.plan import DataScan, Plan
from lightning_memviz.model.units import count_of, format_size
from lightning_memviz.report.sentences import notes as note_sentences
from lightning_memviz.report.sentences.failure import what_failed


def notes(capture: Capture) -> list[str]:
    """Returns all that qualifies a plan's verdict. A real run has none."""
    plan = capture.setup.plan
    if not plan:
        return []
    if plan.is_verbatim:
        return [note.name for note in plan.notes]
    found = [f"This is a plan, made on an emulated {plan.gpu}. {_about_the_allowance(plan)}"]
    if plan.failed_allocation:
        found.append(_at_the_real_capacity(plan))
    return [*found, *_about_the_batches(capture, plan), *note_sentences.sentences(plan.notes)]


def where_it_fails(plan: Plan) -> Iterator[str]:
    if plan.failed_allocation:
        yield _at_the_real_capacity(plan)
    yield from note_sentences.sentences(of_kind(plan.notes, NoteKind.CATCHES_THE_FAILURE))


def outside_torch(plan: Plan) -> str:
    return " and ".join(_outside_torch(plan, "NCCL"))


def _outside_torch(plan: Plan, nccl: str) -> Iterator[str]:
    yield "the CUDA context"
    if plan.communicators:
        yield nccl
    if plan.has_note(NoteKind.UNKNOWN_WORKSPACE):
        yield "larger workspaces"


def data_name(stage: str) -> str:
    return {TRAIN: "training", "validate": "validation", "predict": "prediction"}.get(stage, stage)


def share_read(scan: DataScan) -> str:
    data = f"the {data_name(scan.stage)} data"
    if not scan.total:
        return f"the first {scan.batches:,} batches of {data}, whose length is not known"
    percent = 100 * scan.batches // scan.total
    if not percent:
        return f"<1% of {data}"
    return f"{percent}% of {data}"


def scan_progress(scan: DataScan) -> str:
    return f"Looking for the largest batches: read {share_read(scan)}."


def varies_unseen(capture: Capture, plan: Plan) -> bool:
    """Tells whether the training batches differ in shape, while no scan has looked for the largest."""
    shapes = {trace.position.shapes for trace in capture.traces if trace.position.stage == TRAIN}
    return len(list(filter(None, shapes))) > 1 and not _has_scanned_training(plan)


def _has_scanned_training(plan: Plan) -> bool:
    return any(scan.stage == TRAIN for scan in plan.scans)


def _at_the_real_capacity(plan: Plan) -> str:
    assert plan.failed_allocation
    return f"At the real capacity: {what_failed(plan.failed_allocation)}"


def _about_the_allowance(plan: Plan) -> str:
    allowance = plan.allowance
    size = format_size(plan.allowance_bytes)
    if not allowance or allowance.source == "option":
        return f"It leaves {size} for {outside_torch(plan)}, which is an allowance and not a measurement."
    if allowance.source == "real run":
        return f"It leaves {size} for what is outside torch, as measured in the run that --like names."
    leaves = f"It leaves {format_size(allowance.low)} to {format_size(allowance.high)}"
    if allowance.source == "shared GPU":
        return (
            f"{leaves} for what is outside torch. "
            "The high figure is from the run that --like names, where it may include other processes on that GPU."
        )
    what = " and ".join(_outside_torch(plan, count_of(plan.communicators, "NCCL communicator")))
    return f"{leaves} for {what}. That is an estimate: --like RUN takes it from a real run."


def _about_the_batches(capture: Capture, plan: Plan) -> Iterator[str]:
    count = len([trace for trace in capture.traces if trace.position.stage == TRAIN])
    if varies_unseen(capture, plan):
        yield (
            f"The batches differ in shape, and only the first {count} were planned. A larger batch needs more: "
            "plan with the longest first, or pad to the greatest length."
        )
    elif count > 1 and not _has_scanned_training(plan):
        yield "No DataLoader was scanned, so only the first batches were planned. A larger batch would need more."
    for scan in plan.scans:
        if scan.shapes_vary and not scan.is_whole:
            yield f"The largest batches are those in {share_read(scan)}. Give --scan more seconds to read on."
    if capture.world_size > 1:
        yield "Only rank 0 was planned. Pipeline stages, and ranks with other layers, are not."

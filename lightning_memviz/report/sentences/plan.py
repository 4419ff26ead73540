"""What a plan could not know."""

from collections.abc import Iterator

from lightning_memviz.model.capture import Capture
from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.plan import Blocked, DataScan, Plan, PlanNotes
from lightning_memviz.model.units import format_names, format_size
from lightning_memviz.report.sentences.failure import what_failed

_READS = {
    "guess": "a guess, since no kernel computed it",
    "largest size": "a size that no kernel computed, taken at its largest",
    "uneven choice": "from topk, with the choices as uneven as they can be",
    "true value": "its true value in the planned batches",
}
_CUDNN_GAPS = {
    "benchmark": "cudnn.benchmark was left out. It may raise the real peak, but it uses only memory that is free.",
    "recurrent": "Recurrent layers have the sizes of cuDNN's standard algorithm. A real card may need a little more.",
    "batch norm": "Batch norm has no workspace here. In channels-last layout, a real card may need a little more.",
}


def notes(capture: Capture) -> list[str]:
    """A real run has none."""
    if not (plan := capture.setup.plan):
        return []
    return plan.notes.verbatim or [
        *_about_the_device(plan),
        *_about_later_work(plan.notes),
        *_about_the_run(capture, plan.notes),
        *_about_the_emulation(plan.notes),
    ]


def where_it_fails(plan: Plan) -> Iterator[str]:
    if plan.notes.failed_allocation:
        yield f"At the real capacity: {what_failed(plan.notes.failed_allocation)}"
    if plan.notes.catches_the_failure:
        yield "At the real capacity: The script catches the out-of-memory error and goes on."


def outside_torch(noted: PlanNotes) -> str:
    return "the CUDA context and NCCL" if noted.communicators else "the CUDA context"


def data_name(stage: str) -> str:
    return {TRAIN: "training", "validate": "validation", "predict": "prediction"}.get(stage, stage)


def share_read(scan: DataScan) -> str:
    data = f"the {data_name(scan.stage)} data"
    if not scan.total:
        return f"the first {scan.batches:,} batches of {data}, whose length is not known"
    percent = 100 * scan.batches // scan.total
    return f"{percent or '<1'}% of {data}"


def scan_progress(scan: DataScan) -> str:
    return f"Looking for the largest batches: read {share_read(scan)}."


def varies_unseen(capture: Capture, noted: PlanNotes) -> bool:
    """The training batches differ in shape, and no scan has looked for the largest."""
    shapes = {trace.position.shapes for trace in capture.traces if trace.position.stage == TRAIN}
    return len(shapes) > 1 and not any(scan.stage == TRAIN for scan in noted.scans)


def _about_the_allowance(plan: Plan) -> str:
    noted, allowance = plan.notes, plan.notes.allowance
    size = format_size(plan.allowance_bytes)
    if allowance and allowance.source == "real run":
        return f"It leaves {size} for what is outside torch, as measured in the run that --like names."
    if allowance and allowance.source == "shared GPU":
        return (
            f"It leaves {format_size(allowance.low)} to {format_size(allowance.high)} for what is outside torch. "
            "The high figure is from the run that --like names, where it may include other processes on that GPU."
        )
    if allowance and allowance.source == "estimate":
        nccl = f" and {noted.communicators} NCCL communicator{'s' * (noted.communicators > 1)}"
        return (
            f"It leaves {format_size(allowance.low)} to {format_size(allowance.high)} for the CUDA context"
            f"{nccl if noted.communicators else ''}. That is an estimate: --like RUN takes it from a real run."
        )
    return f"It leaves {size} for {outside_torch(noted)}, which is an allowance and not a measurement."


def _about_the_device(plan: Plan) -> Iterator[str]:
    yield f"This is a plan, made on an emulated {plan.gpu}. {_about_the_allowance(plan)}"
    if plan.notes.lacks_kernels:
        yield f"The installed torch has no kernels for the {plan.gpu}, so the real job needs another build."
    yield from where_it_fails(plan)
    if plan.notes.is_cut_short:
        yield "The figures stop where memory ran out, because the script limits or exhausts any device."
    if plan.fits and plan.notes.smaller_workspaces:
        yield "cuDNN's first choice of workspace does not fit, so torch takes another engine. That can be slow."
    elif plan.fits and plan.notes.retries:
        yield "The device fills up, so torch empties its cache to go on. That is slow."


def _about_later_work(noted: PlanNotes) -> Iterator[str]:
    if noted.skipped_epochs:
        why = "their hooks take too long" if noted.skipped_epochs == "time" else f"they ended in {noted.skipped_epochs}"
        yield f"The epochs after epoch {noted.last_epoch} were not planned, because {why}. They may need more."
    if noted.failed_hooks:
        hooks = format_names(noted.failed_hooks)
        yield f"{hooks} failed without an epoch's batches and with no network. What it changes was not planned."
    if noted.reloads_data:
        yield "The Trainer reloads its DataLoaders, and only the first were read. Later ones may have larger batches."
    if noted.skipped_checkpoint:
        yield "Gathering a checkpoint could not be planned. It may need more than a step does."
    if noted.skipped_batch_size_search:
        yield "The Tuner's search for a batch size was skipped, so this is the size that it starts from. Use --largest."
    if noted.fits_again:
        yield "The script calls fit again later. Only its first call was planned."
    if noted.steps_awaited:
        yield f"An optimizer stepped at most once in {noted.steps_awaited} steps, so it may need more."


def _about_the_run(capture: Capture, noted: PlanNotes) -> Iterator[str]:
    training = [trace.position for trace in capture.traces if trace.position.stage == TRAIN]
    if noted.has_no_trainer and noted.stage != "fit":
        yield "Only inference was planned, because the script took no training step. Training needs more."
    elif noted.has_no_trainer and len(training) == len(capture.traces):
        yield "No evaluation was planned, because none came in the first steps."
    elif noted.stage != "fit":
        yield f"Only Trainer.{noted.stage} was planned, because the script calls it first. Training needs more."
    if varies_unseen(capture, noted):
        yield (
            f"The batches differ in shape, and only the first {len(training)} were planned. A larger batch needs more: "
            "plan with the longest first, or pad to the greatest length."
        )
    elif training and not any(scan.stage == TRAIN for scan in noted.scans) and len(training) > 1:
        yield "No DataLoader was scanned, so only the first batches were planned. A larger batch would need more."
    for scan in noted.scans:
        if scan.shapes_vary and not scan.is_whole:
            yield f"The largest batches are those in {share_read(scan)}. Give --scan more seconds to read on."
    if capture.world_size > 1:
        yield "Only rank 0 was planned. Pipeline stages, and ranks with other layers, are not."


def _about_the_emulation(noted: PlanNotes) -> Iterator[str]:
    if noted.lacks_cudnn:
        yield (
            "Convolutions and recurrent layers ran on torch's own kernels, because this cuDNN cannot be asked without "
            "a GPU. The figure may be too high, most of all for 3D convolutions, or too low by cuDNN's workspace."
        )
    if noted.cudnn_gaps:
        yield " ".join(_CUDNN_GAPS[each] for each in noted.cudnn_gaps)
    if noted.reads:
        lines = (f"{read.line}: {_READS[read.got]}" for read in noted.reads)
        yield "\n".join(["These lines read a value back from the device. A branch or a size may depend on it:", *lines])
    if noted.files:
        yield f"What the script saved was discarded: {format_names(noted.files)}."
    yield from about_the_outside(noted.blocked)
    if noted.refused:
        yield refusal(noted.refused)


_BLOCKED = {
    "connection": "A plan refused the connection to {}. --allow-host HOST lets the script really reach a host.",
    "upload": "A plan dropped the request that would have changed {}, and gave an empty answer. "
    "--allow-host HOST lets the script really reach a host.",
    "confined": "A plan gave no network to {}, and let it change no file, since it does not use the C library.",
    "not started": "A plan did not start {}. It does not use the C library, and this kernel has no Landlock to stop "
    "its writes.",
}


def about_the_outside(blocked: list[Blocked]) -> list[str]:
    sentences = []
    for kind, sentence in _BLOCKED.items():
        if names := [_name_and_line(each) for each in blocked if each.kind == kind]:
            sentences.append(sentence.format(format_names(names)))
    return sentences


def _name_and_line(blocked: Blocked) -> str:
    port = f" (port {blocked.port})" if blocked.port else ""
    line = f" at {blocked.line}" if blocked.line else ""
    return f"{blocked.name}{port}{line}"


def refusal(writes: list[str]) -> str:
    return (
        f"A plan refuses a write that it cannot redirect: {format_names(writes)}. "
        "--allow-write DIR lets the script really change a folder."
    )

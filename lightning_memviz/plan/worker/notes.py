"""What a plan could not know, in words."""

import re
from collections.abc import Iterator, Sequence

from lightning_memviz.model.labels import TRAIN
from lightning_memviz.model.run import Capture
from lightning_memviz.model.units import format_names
from lightning_memviz.plan.protocol import Result
from lightning_memviz.plan.worker.values.kernels import Kernels
from lightning_memviz.plan.worker.values.shadows import Trust

_INSTEAD_OF_CUDNN = re.compile(r"slow_conv|conv_depthwise|thnn_fused_(lstm|gru)")
_READS = {
    Trust.GUESSED: "a guess, since no kernel computed it",
    Trust.ROUTED: "from topk, with the choices as uneven as they can be",
    Trust.REAL: "its true value in the planned batches",
}
_WORST_CASE = "a size that no kernel computed, taken at its largest"


def about_the_run(capture: Capture, result: Result) -> Iterator[str]:
    training = [trace.position for trace in capture.traces if trace.position.stage == TRAIN]
    if result.stage != "fit":
        yield f"Only Trainer.{result.stage} was planned, because the script calls it first. Training needs more."
    if len({position.shapes for position in training}) > 1:
        yield (
            f"The batches differ in shape, and only the first {len(training)} were planned. A larger batch needs more: "
            "plan with the longest first, or pad to the greatest length."
        )
    if result.world_size > 1:
        yield "Only rank 0 was planned. Pipeline stages, and ranks with other layers or larger batches, are not."


def about_later_work(callbacks: set[str], *, fits_again: bool) -> Iterator[str]:
    """``callbacks`` has the names of their classes, with all base classes."""
    if "BaseFinetuning" in callbacks:
        yield "A fine-tuning callback may unfreeze layers later, and they then need more. Plan with them unfrozen."
    if "BatchSizeFinder" in callbacks:
        yield "The Tuner's search for a batch size was skipped, so this is the size that it starts from. Use --largest."
    if fits_again:
        yield "The script calls fit again later. Only its first call was planned."


def about_kernels(kernels: Kernels) -> Iterator[str]:
    if any(map(_INSTEAD_OF_CUDNN.search, kernels.operators)):
        yield (
            "cuDNN's workspace is missing from the figure: convolutions and recurrent layers ran on torch's own "
            "kernels. It can take gigabytes, most of all with cudnn.benchmark."
        )
    if kernels.reads:
        lines = (
            f"{line}: {_WORST_CASE if trust is Trust.GUESSED and line in kernels.sized else _READS[trust]}"
            for line, trust in sorted(kernels.reads.items(), key=lambda read: read[1])
        )
        yield "\n".join(["These lines read a value back from the device. A branch or a size may depend on it:", *lines])


def about_outputs(dropped: Sequence[str]) -> Iterator[str]:
    if names := list(dict.fromkeys(dropped)):
        yield f"What the script saved or sent was discarded: {format_names(names)}."


def failure_hint(kernels: Kernels) -> str:
    return (
        f"Kernels compute nothing in a plan, so it had just got a guess at {kernels.last_guess}."
        if kernels.last_guess
        else ""
    )

"""What piles up within one epoch, such as the outputs of `trainer.predict`, whether or not it is emptied afterwards."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_memviz.findings.leaks.holders import Holding
from lightning_memviz.findings.leaks.leak import cure
from lightning_memviz.findings.leaks.scans import Scan, was_emptied
from lightning_memviz.model.units import format_size

MIN_TENSORS = 3
_PREDICTIONS = "Trainer.predict_loop._predictions"


class PileUp(NamedTuple):
    path: str
    size: int  # at the epoch's end
    message: str


def find(stage: str, start: Scan, now: Scan, batches_left: int | None) -> Iterator[PileUp]:
    batches = now.batches.get(stage, 0) - start.batches.get(stage, 0)
    for path, held in now.holdings.by_path.items() if batches else ():
        before = start.holding(path)
        before = Holding() if was_emptied(before, held) else before
        grown, more = held.size - before.size, held.tensors - before.tensors
        if grown <= 0 or more < max(MIN_TENSORS, batches // 2) or path.startswith(tuple(start.holdings.unknown)):
            continue
        size = held.size + grown * (batches_left or 0) // batches
        when = (
            f"holds {format_size(size)} at the end of the epoch"
            if batches_left == 0
            else f"held {format_size(held.size)} after {batches:,} batches"
            + (f". At the end of the epoch that would be about {format_size(size)}" if batches_left else "")
        )
        message = f"{path} gains {format_size(grown // batches)} a batch in stage {stage}, and {when}. "
        yield PileUp(path, size, message + _advice(path, held))


def _advice(path: str, held: Holding) -> str:
    if path == _PREDICTIONS:
        return "Pass return_predictions=False, and save each batch's predictions with a BasePredictionWriter."
    move = ", or move them to the CPU" if held.on_host * 2 < held.size else ""
    return cure(held) or f"Keep a running result in place of all its tensors{move}."

"""Compares the operators that lead from each batch to its loss."""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from lightning_memviz.model.differences import Alteration, Altered
from lightning_memviz.plan.training import Operation, RecordedBatch, Training


def differences(before: Training, after: Training) -> Iterator[Alteration]:
    for old, new in zip(before.updates, after.updates, strict=False):
        if len(old.batches) != len(new.batches):
            yield Alteration(Altered.SAMPLES, "batches", str(len(old.batches)), str(len(new.batches)))
        for ours, theirs in zip(old.batches, new.batches, strict=False):
            yield from first_difference(_arithmetic(ours), _arithmetic(theirs), _all_about)


def computing(batch: RecordedBatch) -> list[int]:
    """Returns the positions of the operations that the training depends on, apart from those that only move data.

    A number that is known stands for itself, so the way to it is left out.
    """
    operations = batch.operations
    wanted = {position for position, each in enumerate(operations) if each.is_in_the_graph or each.writes_to_a_buffer}
    wanted.update(batch.losses)
    for position in reversed(range(len(operations))):
        if position in wanted:
            unknown = (each for each in operations[position].operands if each.value is None)
            wanted.update(each.source for each in unknown if each.source is not None)
    return [position for position in sorted(wanted) if not operations[position].only_moves]


def first_difference(
    old: list[Operation], new: list[Operation], describe: Callable[[Operation], list[str]]
) -> Iterator[Alteration]:
    for ours, theirs in zip_longest(old, new):
        if not ours or not theirs or ours.name != theirs.name:
            names = [each.name if each else "nothing" for each in (ours, theirs)]
            yield Alteration(Altered.OPERATORS, (ours or theirs).line, *names)
            return
        for parts in zip_longest(describe(ours), describe(theirs), fillvalue="nothing"):
            if parts[0] != parts[1]:
                yield Alteration(Altered.OPERATORS, ours.line, *(f"{ours.name} with {part}" for part in parts))
                return


def _arithmetic(batch: RecordedBatch) -> list[Operation]:
    """A model may build its masks and its indexes in another way once it keeps no cache."""
    return [batch.operations[position] for position in computing(batch) if batch.operations[position].is_float]


def _all_about(operation: Operation) -> list[str]:
    operands = [f"{each.dtype} {list(each.shape)}" for each in operation.operands]
    numbers = [f"{each.value:.9g}" for each in operation.operands if each.value is not None]
    options = [f"{name}={value}" for name, value in operation.options]
    return [*operands, *numbers, *options]

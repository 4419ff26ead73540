"""Compares all that leads from the gradients to the new weights."""

from collections.abc import Iterator
from itertools import zip_longest

from lightning_memviz.model.differences import Alteration, Altered
from lightning_memviz.plan.training import Training, Update, WeightGroup


def differences(before: Training, after: Training) -> Iterator[Alteration]:
    for old, new in zip(before.updates, after.updates, strict=False):
        yield from _of_the_optimizer(old, new)
        yield from _of_the_readers(old, new)
        for old_state, new_state in zip_longest(old.schedules, new.schedules, fillvalue=None):
            yield from _of_the_values(Altered.SCHEDULE, old_state or {}, new_state or {})
    earlier = {(each.name, each.options) for each in before.repeated_writes}
    for operation in after.repeated_writes:
        if (operation.name, operation.options) in earlier:
            continue
        if "batch_norm" in operation.name or not operation.is_float:  # it counts its batches too
            yield Alteration(Altered.RUNNING_STATISTICS, operation.line)
        else:
            yield Alteration(Altered.RECOMPUTATION, operation.line)


def _of_the_optimizer(old: Update, new: Update) -> Iterator[Alteration]:
    if new.with_gradients < old.with_gradients and _count(old.groups) == _count(new.groups):
        yield Alteration(Altered.NOT_UPDATED)
    if old.optimizer != new.optimizer:
        yield Alteration(Altered.GROUPS, "its class", old.optimizer, new.optimizer)
    if old.shapes != new.shapes:
        yield Alteration(Altered.GROUPS, f"the shapes that {old.optimizer} sees", "the weights' own", "flat")
    for number, (ours, theirs) in enumerate(zip_longest(old.groups, new.groups, fillvalue=WeightGroup((), {})), 1):
        if ours.weights != theirs.weights:
            sizes = f"{len(ours.weights)} weights", f"{len(theirs.weights)} others"
            yield Alteration(Altered.GROUPS, f"group {number}", *sizes)
        for difference in _of_the_values(Altered.GROUPS, ours.options, theirs.options):
            if difference.subject == "lr":
                yield Alteration(Altered.SCHEDULE, "the learning rate", difference.before, difference.after)
            else:
                yield difference
    if old.carries_gradients != new.carries_gradients:
        yield Alteration(Altered.CARRIED_GRADIENTS)
    if old.loses_gradients != new.loses_gradients:
        yield Alteration(Altered.LOST_GRADIENTS)
    if old.hooks != new.hooks:
        yield Alteration(Altered.HOOKS)


def _of_the_readers(old: Update, new: Update) -> Iterator[Alteration]:
    lines = new.readers | old.readers
    for reader in sorted(old.readers.keys() ^ new.readers.keys()):
        if reader._replace(is_scaled=not reader.is_scaled) in lines:
            yield Alteration(Altered.SCALED_GRADIENTS, lines[reader])
        else:
            yield Alteration(Altered.READERS, lines[reader], reader.reads, reader.when)


def _of_the_values(kind: Altered, old: dict[str, object], new: dict[str, object]) -> Iterator[Alteration]:
    for name in old | new:
        if old.get(name) != new.get(name):
            yield Alteration(kind, name.strip("_"), str(old.get(name)), str(new.get(name)))


def _count(groups: list[WeightGroup]) -> int:
    return sum(len(group.weights) for group in groups)

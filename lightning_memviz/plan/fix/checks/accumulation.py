"""Tells whether several small batches give the gradients of one large one.

They do if the samples meet only in a sum at the end, and each weighs as much in it as before. The two runs show which
tensors have a dimension for the samples: their shapes differ.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_memviz.model.differences import Alteration, Altered
from lightning_memviz.plan.fix.checks.forward import computing, first_difference
from lightning_memviz.plan.training import Operand, Operation, RecordedBatch, Training, Update

# Along the dimension that they are given, each element of the result depends on others.
_ALONG_A_DIMENSION = ("_softmax", "_log_softmax", "cumsum", "cumprod", "roll", "flip", "sort", "topk", "gather")
_ROUNDING = 1e-6


@dataclass(frozen=True)
class _Weight:
    """This is the factor with which something counts in the loss."""

    constant: float = 1.0
    count: float = 1.0  # it is divided by this too, which depends on the data
    is_counted_for_the_update: bool = False

    @property
    def value(self) -> float:
        return self.constant / self.count if self.count else math.inf


def differences(before: Training, after: Training) -> Iterator[Alteration]:
    if not before.data.batch_size or not after.data.batch_size:
        yield Alteration(Altered.UNKNOWN_DATA)
        return
    yield from _of_the_amounts(before, after)
    pairs = [pair for pair in zip(before.updates, after.updates, strict=False) if pair[0].batches and pair[1].batches]
    for old, new in pairs[1:] or pairs:  # the recording of the first update began within its batch
        yield from _of_an_update(old, new, before, after)
        if new.loses_gradients:
            yield Alteration(Altered.LOST_GRADIENTS)
        yield from (Alteration(Altered.BUFFERS, each.changed_buffer) for each in new.batches if each.changed_buffer)
        if new.hooks:
            yield Alteration(Altered.HOOKS)
        for reader, line in new.readers.items():
            if reader.when == "between the batches of an update":
                yield Alteration(Altered.READERS, line, reader.reads, reader.when)
        if any(batch.draws_random_numbers for batch in new.batches):
            yield Alteration(Altered.RANDOM_NUMBERS)
    samples = zip(before.data.first_samples, after.data.first_samples, strict=False)
    if before.world_size == 1 and any(ours != theirs for ours, theirs in samples):  # ranks may divide them otherwise
        yield Alteration(Altered.DATA)


def _of_the_amounts(before: Training, after: Training) -> Iterator[Alteration]:
    old, new = (each.data.batch_size * each.accumulation for each in (before, after))
    if old != new:
        yield Alteration(Altered.SAMPLES, "samples", str(old), str(new))
    elif before.data.samples and after.data.samples:
        updates = [math.ceil((each.data.batches or 0) / each.accumulation) for each in (before, after)]
        if abs(updates[0] - updates[1]) > 1 or abs(before.data.samples - after.data.samples) >= old:
            yield Alteration(Altered.EPOCH, "updates", *map(str, updates))
        elif before.data.samples % old or after.data.samples % old:
            yield Alteration(Altered.LAST_UPDATE, "samples", str(before.data.samples % old))


def _of_an_update(old: Update, new: Update, before: Training, after: Training) -> Iterator[Alteration]:
    pairs = [(old.batches[0], batch) for batch in new.batches]
    pairs += [(batch, new.batches[-1]) for batch in old.batches[1:]]
    for ours, theirs in pairs:
        yield from _Pair(ours, theirs, before, after, is_a_later_batch=theirs is not new.batches[0]).differences()


class _Pair:
    """A pair is a batch of each run."""

    def __init__(
        self, old: RecordedBatch, new: RecordedBatch, before: Training, after: Training, *, is_a_later_batch: bool
    ) -> None:
        self._old, self._new = _Side(old, before), _Side(new, after)
        self._is_a_later_batch = is_a_later_batch
        self._ratio = before.data.batch_size / after.data.batch_size
        self._has_padding = before.data.shapes_vary or after.data.shapes_vary
        self._has_a_mask = after.data.has_a_mask

    def differences(self) -> Iterator[Alteration]:
        old, new = self._old, self._new
        if old.names() != new.names()[: len(old.names())]:  # a model may build its masks in another way
            old.keep_only_floats()
            new.keep_only_floats()
        aligned = enumerate(zip(old.operations(), new.operations(), strict=False))
        sums = [at for at, (ours, theirs) in aligned if _joins_the_samples(ours, theirs)]
        old.find_the_tail(sums)
        new.find_the_tail(sums)
        if unlike := list(first_difference(old.body(), new.body(), _whatever_the_size)):
            yield from unlike
            return
        mixing = [ours for ours, theirs in zip(old.body(), new.body(), strict=True) if self._mixes(ours, theirs)]
        for operation in [*mixing, *old.weigh(), *new.weigh()][:1]:
            yield Alteration(Altered.MIXED_SAMPLES, operation.line, operation.name.strip("_"))
            return
        if not old.terms:
            yield Alteration(Altered.UNCHECKED)
        for (line, ours), (_, theirs) in zip(old.terms, new.terms, strict=False):
            if not self._weighs_alike(ours, theirs):
                yield Alteration(Altered.LOSS_WEIGHTS, line)

    def _weighs_alike(self, old: _Weight, new: _Weight) -> bool:
        if not self._has_padding:
            return math.isclose(old.value, new.value, rel_tol=_ROUNDING)
        # The two runs have other lengths, so only a count over the whole update is sure to be the same.
        is_counted_alike = new.is_counted_for_the_update or not self._is_a_later_batch
        return self._has_a_mask and is_counted_alike and math.isclose(old.constant, new.constant, rel_tol=_ROUNDING)

    def _mixes(self, old: Operation, new: Operation) -> bool:
        options = dict(old.options)
        if "batch_norm" in old.name:
            return bool(options.get("training", True))
        if not old.results or len(old.results[0]) != len(new.results[0]):
            return False
        ratios = [ours / max(theirs, 1) for ours, theirs in zip(old.results[0], new.results[0], strict=True)]
        of_the_samples = {axis for axis, ratio in enumerate(ratios) if ratio == self._ratio}
        if len(of_the_samples) > 1:  # it has each pair of samples
            return True
        if not self._has_padding and any(ratio not in (0, 1, self._ratio) for ratio in ratios):
            return True
        if old.name in ("index", "index_select"):  # with the same shape, it puts them in another order
            return len(old.operands) == 2 and old.operands[0].shape == old.results[0] and 0 in of_the_samples
        axes: Any = options.get("dim", options.get("dims"))
        if old.name not in _ALONG_A_DIMENSION or not ratios:
            return False
        return any(axis % len(ratios) in of_the_samples for axis in np.atleast_1d(axes))


class _Side:
    """This is one batch of a pair. Its tail is all that follows from a sum over its samples.

    Attributes:
        terms: The line and the weight of each part of the loss.
    """

    def __init__(self, batch: RecordedBatch, training: Training) -> None:
        self._batch, self._training = batch, training
        self._positions = computing(batch)
        self._sums: set[int] = set()
        self._tail: set[int] = set()
        self._to_follow: list[tuple[int, _Weight]] = []
        self.terms: list[tuple[str, _Weight]] = []

    def operations(self) -> list[Operation]:
        return [self._batch.operations[position] for position in self._positions]

    def names(self) -> list[str]:
        return [each.name for each in self.operations()]

    def keep_only_floats(self) -> None:
        self._positions = [position for position in self._positions if self._batch.operations[position].is_float]

    def find_the_tail(self, sums: list[int]) -> None:
        self._sums = {self._positions[at] for at in sums}
        for position, operation in enumerate(self._batch.operations):
            if position in self._sums or any(map(self._is_of_the_tail, operation.operands)):
                self._tail.add(position)

    def body(self) -> list[Operation]:
        return [self._batch.operations[position] for position in self._positions if position not in self._tail]

    def weigh(self) -> list[Operation]:
        """Finds the terms. Returns the operations that use a sum over the samples for anything else."""
        in_the_tail = (self._batch.operations[position] for position in sorted(self._tail))
        misuses = [each for each in in_the_tail if each.writes_to_a_buffer]
        whole = _Weight(self._training.loss_correction)
        self._to_follow = [(position, whole) for position in self._batch.losses if position in self._tail]
        while self._to_follow:
            misuses += self._follow(*self._to_follow.pop())
        return misuses

    def _follow(self, position: int, weight: _Weight) -> Iterator[Operation]:
        """Goes one step from the loss back to the sums. A running sum may have too many steps for a recursion."""
        operation = self._batch.operations[position]
        inner = [each for each in operation.operands if self._is_of_the_tail(each)]
        others = [each for each in operation.operands if each not in inner]
        if position in self._sums:
            if inner:
                yield self._first_sum_before(position)
            elif operation.divisor is None:
                yield operation
            else:
                self.terms.append((operation.line, replace(weight, count=weight.count * operation.divisor)))
            return
        if operation.name in ("add", "sub"):
            for _ in (each for each in others if each.value is None):  # such as a penalty on the weights
                self.terms.append((operation.line, _Weight(weight.value * self._training.accumulation)))
        elif operation.name in ("sum", "mean"):
            weight = replace(weight, constant=weight.constant / (operation.divisor or 1))
        elif operation.name == "mul" and len(others) == 1:
            weight = replace(weight, constant=weight.constant * _known(others[0]))
        elif operation.name == "div" and others == [operation.operands[1]]:
            weight = _divided(weight, others[0])
        elif operation.name != "neg" and not operation.only_moves:
            yield operation
            return
        for operand in reversed(inner):
            assert operand.source is not None
            self._to_follow.append((operand.source, weight))

    def _first_sum_before(self, position: int) -> Operation:
        operation = self._batch.operations[position]
        while inner := [each.source for each in operation.operands if self._is_of_the_tail(each)]:
            operation = self._batch.operations[inner[0] or 0]
        return operation

    def _is_of_the_tail(self, operand: Operand) -> bool:
        return operand.value is None and operand.source in self._tail


def _known(operand: Operand) -> float:
    """A factor that is not known does not depend on the samples, so it is the same in both runs."""
    if operand.value is None:
        return 1
    return operand.value


def _divided(weight: _Weight, divisor: Operand) -> _Weight:
    if divisor.is_on_the_device and divisor.value is not None:
        return _Weight(weight.constant, weight.count * divisor.value, is_counted_for_the_update=divisor.source is None)
    return replace(weight, constant=weight.constant / (_known(divisor) or math.nan))


def _joins_the_samples(old: Operation, new: Operation) -> bool:
    operands_differ = [each.shape for each in old.operands] != [each.shape for each in new.operands]
    return old.name == new.name and operands_differ and old.results == new.results


def _whatever_the_size(operation: Operation) -> list[str]:
    """Whole numbers are left out, since they are sizes."""
    operands = [each.dtype for each in operation.operands]
    numbers = [
        f"{each.value:.9g}" for each in operation.operands if each.value is not None and not each.is_on_the_device
    ]
    options = [f"{name}={value}" for name, value in operation.options if isinstance(value, bool | float | str)]
    return [*operands, *numbers, *options]

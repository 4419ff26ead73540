"""Whether small batches give the gradients of a large one, on trainings that are written out by hand."""

import pytest

from lightning_memviz.model.differences import Altered
from lightning_memviz.plan.fix.checks import accumulation
from lightning_memviz.plan.training import Data, Operand, Operation, RecordedBatch, Training, Update


def summed_over_time(steps, size, parts, divisor):
    """The loss is a running sum with a mean for each step, as in a recurrent net."""
    operations = []

    def number(name, *operands, **more):
        operations.append(Operation(name, operands, ((),), (), "job.py:1", is_in_the_graph=True, **more))
        return Operand((), "float32", len(operations) - 1, None)

    rows = Operand((size,), "float32", None, None)
    loss = number("mean", rows, divisor=size)
    for _ in range(steps - 1):
        loss = number("add", loss, number("mean", rows, divisor=size))
    loss = number("div", loss, Operand((), "int64", None, divisor, is_on_the_device=False))
    update = Update("SGD", [], [], 1, False, 0, [], [RecordedBatch(operations, [loss.source])] * parts, {})
    return Training([update], Data(size), accumulation=parts)


@pytest.mark.parametrize(("divisor", "kinds"), [(2, set()), (1, {Altered.LOSS_WEIGHTS})])
def test_a_loss_of_thousands_of_terms_is_followed_to_each(divisor, kinds):
    before, after = summed_over_time(2000, 8, 1, 1), summed_over_time(2000, 4, 2, divisor)
    assert {each.kind for each in accumulation.differences(before, after)} == kinds

"""Tells which of some changes alter the training, by comparing runs with and without them."""

from collections.abc import Callable, Sequence

from lightning_memviz.changes import Change
from lightning_memviz.model.differences import Alteration, Altered
from lightning_memviz.model.script import Script
from lightning_memviz.plan.fix.checks import compare
from lightning_memviz.plan.training import Training

Verdicts = dict[str, Alteration]  # by the name of each change that alters something


class Judge:
    """Args:
    training_with: Gives the training with those changes, or None if that run has failed.
    """

    def __init__(self, script: Script, training_with: Callable[[Sequence[Change]], Training | None]) -> None:
        self._script, self._training_with = script, training_with

    def verdicts(self, changes: Sequence[Change]) -> Verdicts:
        """Where several of them may have caused a difference, it compares once more without the costliest."""
        differences = self._differences(changes)
        found: Verdicts = {}
        for difference in differences:
            suspects = [each for each in changes if difference.kind in each.may_alter] or list(changes)
            if difference.kind is Altered.UNCHECKED:
                return {each.name: difference for each in changes if each.may_alter}
            if len(suspects) > 1:
                return self._without(suspects[-1], changes, difference)
            if suspects[0].name not in found or found[suspects[0].name].is_slight:
                found[suspects[0].name] = difference
        return found

    def _without(self, suspect: Change, changes: Sequence[Change], difference: Alteration) -> Verdicts:
        others = [each for each in changes if each is not suspect]
        found = self.verdicts(others)
        if not found:
            own = [each for each in self._differences(changes) if not each.is_slight]
            return {suspect.name: next(iter(own), difference)}
        return found | self.verdicts([each for each in changes if each.name not in found])

    def _differences(self, changes: Sequence[Change]) -> list[Alteration]:
        if not any(each.may_alter for each in changes):
            return []
        before, after = self._training_with([]), self._training_with(changes)
        if not before or not after:
            return [Alteration(Altered.UNCHECKED)]
        altered = frozenset().union(*(each.may_alter for each in changes))
        splits, shards = Altered.SAMPLES in altered, Altered.ONE_SHARD in altered
        return compare(before, after, self._script, splits_batches=splits, shards=shards)

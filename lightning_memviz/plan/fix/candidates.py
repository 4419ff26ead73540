"""The changes that could help this job, and the code for each choice of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_memviz import changes, frameworks
from lightning_memviz.changes import Change
from lightning_memviz.changes.replaying import peak_with, typical_batches
from lightning_memviz.changes.sharding import MoreGpus
from lightning_memviz.model.code import Code, can_be_applied
from lightning_memviz.model.job import Job
from lightning_memviz.model.script import Script
from lightning_memviz.plan.fix import naming
from lightning_memviz.plan.fix.search import Choice, Option

HARMLESS, SLIGHT_HARM, HARM = range(3)


@dataclass
class _Ladder:
    """A ladder has the levels of one change, with the mildest first."""

    option: Option
    levels: list[Change]
    way: int = 0  # among those that can be applied


class Candidates:
    """Attributes:
    out_of_reach: The changes that have no code which can be written into this script, each at its first level.
    given_up: The names of those that have failed. No other change brings them in.
    """

    def __init__(self, job: Job, script: Script) -> None:
        self._script, self._framework = script, frameworks.named(script.framework)
        self._batches = typical_batches(job)
        self._ladders: dict[str, _Ladder] = {}
        self.out_of_reach: list[Change] = []
        self.given_up: Mapping[str, str] = {}
        for kind in changes.FOR_A_FIX:
            levels = kind.levels(job, script)
            if usable := [each for each in levels if self._ways(each, script)]:
                harm = HARM if kind.changes_results else HARMLESS
                option = Option(kind.name, len(usable), kind.is_estimate, kind.ends_fragmentation, harm)
                self._ladders[kind.name] = _Ladder(option, usable)
            else:
                self.out_of_reach += filter(self._is_worth_naming, levels[:1])
        self.options = [ladder.option for ladder in self._ladders.values()]

    def chosen(self, choice: Choice) -> list[Change]:
        """Returns the changes of a choice, with those that they bring in."""
        levels = dict(zip(self._ladders, choice, strict=True))
        names = {name for name, level in levels.items() if level}
        for name in reversed(self._ladders):  # a change is brought in only by later ones
            if name not in self.given_up and self.first_level(name).is_implied_by(names):
                names.add(name)
        found = [self._ladders[name].levels[max(level, 1) - 1] for name, level in levels.items() if name in names]
        return [change for change in found if not change.gives_way_to(names)]

    def first_level(self, name: str) -> Change:
        return self._ladders[name].levels[0]

    def predict(self, choice: Choice) -> int:
        return peak_with(self.chosen(choice), self._batches)

    def code(self, change: Change, among: Sequence[Change] = ()) -> Code:
        """Returns the way that is being tried. For a change that is out of reach, that is the usual one."""
        script = self._script
        for other in among:
            if isinstance(other, MoreGpus):
                script = replace(script, world_size=other.count)
        ways = self._ways(change, script)
        if not ways:
            return next(filter(None, change.ways(script, self._framework)), [])
        way = ways[min(self._ladders[change.name].way, len(ways) - 1)]
        return list(map(naming.fitted, way))

    def try_another_way(self, name: str) -> bool:
        """Moves on to the next code for that change, or for one that it brings in. Tells whether there was any."""
        for other, ladder in reversed(self._ladders.items()):
            is_suspect = other == name or ladder.levels[0].is_implied_by({name})
            if is_suspect and ladder.way + 1 < len(self._ways(ladder.levels[0], self._script)):
                ladder.way += 1
                return True
        return False

    def raise_harm(self, name: str, harm: int) -> None:
        option = self._ladders[name].option
        option.harm = max(option.harm, harm)

    def _ways(self, change: Change, script: Script) -> list[Code]:
        return list(filter(can_be_applied, change.ways(script, self._framework)))

    def _is_worth_naming(self, change: Change) -> bool:
        """A change that gains nothing yet may gain beside others, unless it can be replayed exactly."""
        if not change.is_advice or not self.code(change):
            return False
        return change.is_estimate or peak_with([change], self._batches) < peak_with([], self._batches)

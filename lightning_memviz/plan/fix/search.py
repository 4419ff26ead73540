"""Finds the cheapest choice of changes that fits, in few plans.

A choice has a level for each option, where 0 leaves it out. Any level of one option costs more than all earlier ones.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lightning_memviz import debug
from lightning_memviz.model.units import MIB

Choice = tuple[int, ...]
MAX_PLANS = 12
EXPANDABLE = "expandable_segments"
# As shares of the room:
_DOUBT, _DOUBT_OF_AN_ESTIMATE, _SLACK_IF_EXPANDABLE = 0.01, 0.15, 0.004
_PAGES = 24 * MIB  # the allocator takes memory in pieces of up to 20 MiB
_ABOUT_AS_CLOSE = 0.02  # of the peak
_TRIES_AT_THE_CLOSEST = 3
_FAR = 100  # the distance between two choices that differ in a change that is only estimated


class Option(NamedTuple):
    name: str
    levels: int = 1
    is_estimate: bool = False  # the replay has only arithmetic for it


class Outcome(NamedTuple):
    fits: bool
    peak: int
    reserved: int  # the least that would do, if it does not fit
    room: int


class FixSearch:
    """Args:
        predict: The peak with a choice. Each plan then corrects it for the choices nearby.
        plan: A choice's outcome, or the error that the script ended in.

    Attributes:
        failed: The options that were given up, with that error.
    """

    def __init__(
        self,
        options: Sequence[Option],
        start: Outcome,
        predict: Callable[[Choice], int],
        plan: Callable[[Choice], Outcome | str],
    ) -> None:
        self._options, self._predict, self._plan = options, functools.cache(predict), plan
        self._known = {(0,) * len(options): start}
        self._errors: list[Choice] = []
        self._suspects: list[str] = []  # left out one after another, for the same error
        self.failed: dict[str, str] = {}
        self.plans = 0

    def run(self) -> Choice:
        """The cheapest that has been planned and fits, or else the closest."""
        while self.plans < MAX_PLANS and (choice := self._next()):
            self._try(choice)
        return self._best()

    def _next(self) -> Choice | None:
        best = self._best()
        has_a_fit = self._known[best].fits
        likely = self._cheapest(len(best))
        excess = self._excess(likely)
        if has_a_fit:
            is_worth_it = _cost(likely) < _cost(best) and excess <= 0
        else:
            is_closer = excess < self._excess(best) - _ABOUT_AS_CLOSE * self._known[best].peak
            is_worth_it = excess <= self._doubt(likely) or (is_closer and len(self._known) <= _TRIES_AT_THE_CLOSEST)
        wanted = [*[likely] * is_worth_it, *(self._doubtful(best) if has_a_fit else ())]
        return next((each for each in wanted if each not in self._known and each not in self._errors), None)

    def _best(self) -> Choice:
        if fitting := [choice for choice, outcome in self._known.items() if outcome.fits]:
            return min(fitting, key=_cost)
        return min(self._known, key=lambda choice: self._known[choice].reserved - self._known[choice].room)

    def _cheapest(self, count: int) -> Choice:
        """Of the first options, that is expected to fit. If none is, the cheapest that comes about as close as any."""
        choice = tuple(
            each.levels * (at < count and each.name not in self.failed) for at, each in enumerate(self._options)
        )
        for at in range(len(choice)):  # some changes do harm to some jobs
            choice = min(choice, _with(choice, at, 0), key=self._predict)
        excess = self._excess(choice)
        allowed = max(excess, 0) + (excess > self._doubt(choice)) * _ABOUT_AS_CLOSE * self._predict(choice)
        for at in reversed(range(len(choice))):

            def will_do(level: int, at: int = at, choice: Choice = choice) -> bool:
                return self._excess(_with(choice, at, level)) <= allowed

            choice = _with(choice, at, 0 if will_do(0) else bisect.bisect(range(choice[at]), False, key=will_do))
        return choice

    def _doubtful(self, choice: Choice) -> Iterator[Choice]:
        """Cheaper choices nearby, where only a plan can tell that they would not fit."""
        used = [at for at, level in enumerate(choice) if level]
        without_the_costliest = self._cheapest(used[-1])
        if self._excess(without_the_costliest) <= self._doubt(without_the_costliest):
            yield from [without_the_costliest] * (not self._is_ruled_out(without_the_costliest))
        for at in reversed(used):
            for level in dict.fromkeys((0, choice[at] - 1)):
                other = _with(choice, at, level)
                least = self._excess(other) - self._slack(other) * (not level)
                if least <= self._doubt(other) and not self._is_ruled_out(other):
                    yield other

    def _doubt(self, choice: Choice) -> float:
        """How far its prediction may be off."""
        near = self._nearest(choice)
        is_estimate = self._distance(choice, near) >= _FAR
        return _PAGES + self._known[near].room * (_DOUBT_OF_AN_ESTIMATE if is_estimate else _DOUBT)

    def _nearest(self, choice: Choice) -> Choice:
        return min(reversed(self._known), key=lambda other: self._distance(choice, other))

    def _excess(self, choice: Choice) -> float:
        """What it is expected to lack. That is negative if it has room."""
        if known := self._known.get(choice):
            return min(known.reserved - known.room, 0) if known.fits else max(known.reserved - known.room, 1)
        outcome = self._known[near := self._nearest(choice)]
        excess = self._predict(choice) + outcome.peak - self._predict(near) + self._slack(choice) - outcome.room
        return max(excess, 1) if self._is_ruled_out(choice) else excess

    def _slack(self, choice: Choice) -> float:
        """What torch must reserve beyond the peak. A job that fits may have kept more than that."""
        at = next((at for at, option in enumerate(self._options) if option.name == EXPANDABLE), None)
        failing = [other for other, outcome in self._known.items() if not outcome.fits]
        alike = [other for other in failing if at is None or other[at] == choice[at]]
        if not alike:
            return _PAGES + _SLACK_IF_EXPANDABLE * self._known[failing[0]].room
        outcome = self._known[alike[-1]]
        return (outcome.reserved - outcome.peak) * min(self._predict(choice) / max(self._predict(alike[-1]), 1), 1)

    def _is_ruled_out(self, choice: Choice) -> bool:
        """A choice with all of it and more did not fit. Changes that are only estimated may do harm, so those match."""

        def has_all(other: Choice) -> bool:
            levels = zip(self._options, choice, other, strict=True)
            return all(ours == theirs if option.is_estimate else ours <= theirs for option, ours, theirs in levels)

        return any(not outcome.fits and has_all(other) for other, outcome in self._known.items())

    def _distance(self, choice: Choice, other: Choice) -> float:
        levels = zip(self._options, choice, other, strict=True)
        return sum((ours != theirs) * (_FAR if option.is_estimate else 1) for option, ours, theirs in levels)

    def _try(self, choice: Choice) -> None:
        """After an error, the costliest option that has never worked is left out."""
        self.plans += 1
        outcome = self._plan(choice)
        if isinstance(outcome, Outcome):
            self._known[choice] = outcome
            self._clear_suspects()
            return
        self._errors.append(choice)
        used = [at for at, level in enumerate(choice) if level]
        untried = [at for at in used if not any(other[at] for other in self._known)] or used
        self.failed[name := self._options[untried[-1]].name] = outcome
        debug.log("fix", f"{name} is dropped, because a plan with it ended in {outcome}")
        self._suspects = [*(each for each in self._suspects if self.failed[each] == outcome), name]
        if len(untried) == 1:
            self._clear_suspects()

    def _clear_suspects(self) -> None:
        """The last is to blame, since the error outlived the others."""
        for name in self._suspects[:-1]:
            del self.failed[name]
        self._suspects = []


def _cost(choice: Choice) -> Choice:
    return choice[::-1]


def _with(choice: Choice, at: int, level: int) -> Choice:
    return (*choice[:at], level, *choice[at + 1 :])

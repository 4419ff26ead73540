"""Finds the cheapest choice of changes that fits, in few plans.

A choice has a level for each option, where 0 leaves it out. Any level of an option costs more than all cheaper ones.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memviz import debug
from lightning_memviz.model.units import MIB

Choice = tuple[int, ...]
ENOUGH_PLANS = 6  # once one fits. With the two of the job as it is, that makes eight.
MAX_PLANS = 10
# How far a prediction may be off, as shares of the room. Replays were within 1% in the tests, and estimates within 15%.
_DOUBT, _DOUBT_OF_AN_ESTIMATE = 0.01, 0.15
_SLACK_IF_EXPANDABLE = 0.004  # of the room, which torch reserves beyond the peak even then
_PAGES = 24 * MIB  # the allocator takes memory in pieces of up to 20 MiB
_ABOUT_AS_CLOSE = 0.02  # of the peak. A change that gains less is not worth naming where nothing fits.
_TRIES_AT_THE_CLOSEST = 2


@dataclass
class Option:
    name: str
    levels: int = 1
    is_estimate: bool = False  # the replay has only arithmetic for it
    ends_fragmentation: bool = False
    harm: int = 0  # to the results. It outranks the order of the options, and a plan may raise it.


class Outcome(NamedTuple):
    fits: bool
    peak: int
    reserved: int  # the least that would do, if it does not fit
    room: int

    @property
    def excess(self) -> int:
        """It is negative if there is room left."""
        if self.fits:
            return min(self.reserved - self.room, 0)
        return max(self.reserved - self.room, 1)


class Setback(NamedTuple):
    """A setback is a plan that failed, or in which a change did not do what was meant."""

    cause: str
    culprit: str | None = None  # the option, if it is known


class FixSearch:
    """Args:
        predict: Gives the peak with a choice. Each plan then corrects that for the choices nearby.
        has_another_way: Is asked before an option is given up. If it says yes, the option's code has changed.

    Attributes:
        given_up: The options that failed, each with the cause.
    """

    def __init__(
        self,
        options: Sequence[Option],
        start: Outcome,
        predict: Callable[[Choice], int],
        plan: Callable[[Choice], Outcome | Setback],
        has_another_way: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._options, self._plan, self._has_another_way = options, plan, has_another_way
        self._predict = functools.cache(predict)
        self._known = {(0,) * len(options): start}
        self._failed: set[Choice] = set()
        self._suspects: list[str] = []  # given up one after another, for the same error
        self.given_up: dict[str, str] = {}
        self.plans = 0

    def run(self) -> Choice:
        """Returns the cheapest that has been planned and fits, or else the closest."""
        while self.plans < (ENOUGH_PLANS if self._has_a_fit() else MAX_PLANS):
            untried = (each for each in self._worth_a_plan() if each not in self._known and each not in self._failed)
            choice = next(untried, None)
            if not choice:
                break
            self._try(choice)
        return self._best()

    # ---- What to plan next

    def _worth_a_plan(self) -> Iterator[Choice]:
        best = self._best()
        likely = self._cheapest(self._by_cost())
        if not self._has_a_fit():
            harmless = self._cheapest([at for at in self._by_cost() if not self._options[at].harm])
            if self._may_fit(harmless):
                yield harmless
            gain = self._excess(best) - self._excess(likely)
            is_closer = gain > _ABOUT_AS_CLOSE * self._known[best].peak and len(self._known) <= _TRIES_AT_THE_CLOSEST
            if self._may_fit(likely) or is_closer:
                yield likely
            if self._may_fit(everything := self._all_that_helps(self._by_cost())):
                yield everything
            return
        if self._cost(likely) < self._cost(best) and self._excess(likely) <= 0:
            yield likely
        yield from (each for each in self._cheaper_than(best) if not self._is_ruled_out(each))

    def _cheaper_than(self, choice: Choice) -> Iterator[Choice]:
        """Gives choices nearby, where only a plan can tell that they would not fit."""
        order = self._by_cost()
        used = [at for at in order if choice[at]]
        without_the_costliest = self._cheapest(order[: order.index(used[-1])])
        if self._may_fit(without_the_costliest):
            yield without_the_costliest
        for at in reversed(used):
            without = _with(choice, at, 0)
            if self._excess(without) - self._slack(without) <= self._doubt(without):
                yield without
            one_less = _with(choice, at, choice[at] - 1)
            if self._may_fit(one_less):
                yield one_less

    def _cheapest(self, allowed: list[int]) -> Choice:
        """Returns the cheapest choice of those options that is expected to fit, or else to come closest."""
        choice = self._all_that_helps(allowed)
        goal = max(self._excess(choice), 0)
        if not self._may_fit(choice):
            goal += _ABOUT_AS_CLOSE * self._predict(choice)
        for at in reversed(allowed):
            choice = _with(choice, at, self._least_level(choice, at, goal))
        return choice

    def _all_that_helps(self, allowed: list[int]) -> Choice:
        choice = (0,) * len(self._options)
        for at in allowed:
            if self._options[at].name not in self.given_up:
                choice = _with(choice, at, self._options[at].levels)
        for at in allowed:  # some changes do harm to some jobs
            choice = min(choice, _with(choice, at, 0), key=self._predict)
        return choice

    def _least_level(self, choice: Choice, at: int, goal: float) -> int:
        def will_do(level: int) -> bool:
            return self._excess(_with(choice, at, level)) <= goal

        if will_do(0):
            return 0
        return bisect.bisect(range(choice[at]), False, key=will_do)

    def _by_cost(self) -> list[int]:
        return sorted(range(len(self._options)), key=lambda at: self._options[at].harm)

    def _cost(self, choice: Choice) -> list[int]:
        return [choice[at] for at in reversed(self._by_cost())]

    def _has_a_fit(self) -> bool:
        return any(outcome.fits for outcome in self._known.values())

    def _best(self) -> Choice:
        if self._has_a_fit():
            return min((choice for choice, outcome in self._known.items() if outcome.fits), key=self._cost)
        return min(self._known, key=lambda choice: self._known[choice].excess)

    # ---- What to expect of a choice

    def _may_fit(self, choice: Choice) -> bool:
        return self._excess(choice) <= self._doubt(choice)

    def _excess(self, choice: Choice) -> float:
        if choice in self._known:
            return self._known[choice].excess
        near = self._nearest(choice)
        peak = self._known[near].peak + self._predict(choice) - self._predict(near)
        excess = peak + self._slack(choice) - self._known[near].room
        if self._is_ruled_out(choice):
            return max(excess, 1)
        return excess

    def _doubt(self, choice: Choice) -> float:
        near = self._nearest(choice)
        other_estimates, _ = self._distance(choice, near)
        share = _DOUBT_OF_AN_ESTIMATE if other_estimates else _DOUBT
        return _PAGES + share * self._known[near].room

    def _slack(self, choice: Choice) -> float:
        """Returns what torch must reserve beyond the peak. Only a plan that did not fit has kept no more than that."""
        failing = [other for other, outcome in self._known.items() if not outcome.fits]
        alike = [other for other in failing if self._is_expandable(other) == self._is_expandable(choice)]
        if not alike:
            return _PAGES + _SLACK_IF_EXPANDABLE * self._known[failing[0]].room
        outcome = self._known[alike[-1]]
        share_of_its_peak = self._predict(choice) / max(self._predict(alike[-1]), 1)
        return (outcome.reserved - outcome.peak) * min(share_of_its_peak, 1)

    def _is_expandable(self, choice: Choice) -> bool:
        return any(level and option.ends_fragmentation for option, level in zip(self._options, choice, strict=True))

    def _is_ruled_out(self, choice: Choice) -> bool:
        return any(not outcome.fits and self._has_all_of(other, choice) for other, outcome in self._known.items())

    def _has_all_of(self, choice: Choice, other: Choice) -> bool:
        """More of a change that is only estimated may do harm, so those must match."""
        for option, ours, theirs in zip(self._options, choice, other, strict=True):
            if ours < theirs or (option.is_estimate and ours != theirs):
                return False
        return True

    def _nearest(self, choice: Choice) -> Choice:
        return min(reversed(self._known), key=lambda other: self._distance(choice, other))

    def _distance(self, choice: Choice, other: Choice) -> tuple[int, int]:
        """Returns in how many estimated options they differ, and in how many in all."""
        unlike = [option for option, ours, theirs in zip(self._options, choice, other, strict=True) if ours != theirs]
        return sum(option.is_estimate for option in unlike), len(unlike)

    # ---- Plans, and their failures

    def _try(self, choice: Choice) -> None:
        self.plans += 1
        outcome = self._plan(choice)
        if isinstance(outcome, Outcome):
            self._known[choice] = outcome
            self._clear_all_but_the_last_suspect()
            return
        suspects = [outcome.culprit] if outcome.culprit else self._never_worked(choice)
        name = suspects[-1]
        if self._has_another_way(name):
            debug.log("fix", f"{name} is tried in another way, because a plan with it ended in {outcome.cause}")
            return
        debug.log("fix", f"{name} is dropped, because a plan with it ended in {outcome.cause}")
        if name in self._used(choice):  # otherwise another change has brought it in, and can be tried without it
            self._failed.add(choice)
        self.given_up[name] = outcome.cause
        self._predict.cache_clear()
        self._suspects = [each for each in self._suspects if self.given_up[each] == outcome.cause] + [name]
        if len(suspects) == 1:
            self._clear_all_but_the_last_suspect()

    def _used(self, choice: Choice) -> list[str]:
        return [option.name for option, level in zip(self._options, choice, strict=True) if level]

    def _never_worked(self, choice: Choice) -> list[str]:
        """Returns those options of a choice, with the costliest last. If all have worked before, it returns all."""
        used = [at for at in self._by_cost() if choice[at]]
        new = [at for at in used if not any(other[at] for other in self._known)]
        return [self._options[at].name for at in new or used]

    def _clear_all_but_the_last_suspect(self) -> None:
        """The last is to blame, since the error outlived the others."""
        for name in self._suspects[:-1]:
            del self.given_up[name]
        self._suspects = []


def _with(choice: Choice, at: int, level: int) -> Choice:
    return (*choice[:at], level, *choice[at + 1 :])

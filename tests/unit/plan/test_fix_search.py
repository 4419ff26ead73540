"""The search of `plan --fix`, on jobs whose every plan is known by arithmetic."""

import itertools
import random

import pytest

from lightning_memviz.plan.fix.search import FixSearch, Option, Outcome, Setback

GIB = 2**30
OPTIONS = [
    Option("fused"),
    Option("expandable_segments", ends_fragmentation=True),
    Option("blocks", 32),
    Option("gpus", 3, is_estimate=True),
]


def searched(room, *, error=1.0, breaks=(), slack=2 * GIB):
    """The replay gets each saving wrong by the factor ``error``."""

    def peak(choice, error=1.0):
        fused, _, blocks, gpus = choice
        return int((60 - error * (4 * fused + blocks + 16 * (1 - 0.5**gpus))) * GIB)

    def plan(choice):
        if any(level and option.name in breaks for option, level in zip(OPTIONS, choice, strict=True)):
            return Setback("an error")
        reserved = peak(choice) + slack * (not choice[1])
        return Outcome(reserved <= room * GIB, peak(choice), reserved, int(room * GIB))

    search = FixSearch(OPTIONS, plan((0, 0, 0, 0)), lambda choice: peak(choice, error), plan)
    every = itertools.product(*(range(option.levels + 1) for option in OPTIONS))
    fitting = [choice for choice in every if getattr(plan(choice), "fits", False)]
    return search.run(), min(fitting, key=lambda choice: choice[::-1], default=None), search


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_the_cheapest_choice_in_few_plans(seed):
    draw = random.Random(seed)
    found, cheapest, search = searched(draw.uniform(11, 61), error=draw.uniform(0.95, 1.05))
    assert found == cheapest and search.plans <= 6


def test_a_change_that_breaks_the_script_is_given_up_and_no_other():
    found, cheapest, search = searched(45.5, breaks=["fused"])
    assert found == cheapest and search.given_up == {"fused": "an error"}


def test_the_closest_has_all_that_helps_and_nothing_else():
    found, cheapest, search = searched(5, slack=0)
    assert cheapest is None and found == (1, 0, 32, 3) and search.plans <= 2


def test_nothing_is_planned_if_nothing_helps():
    search = FixSearch(OPTIONS[:1], Outcome(False, 9 * GIB, 9 * GIB, GIB), lambda choice: 9 * GIB, pytest.fail)
    assert search.run() == (0,) and not search.plans

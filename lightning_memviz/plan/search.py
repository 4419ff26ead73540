"""This module finds the largest value that fits, in few trials."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Trial(NamedTuple):
    fits: bool
    excess: float  # roughly the bytes beyond the capacity; negative where there is room, and infinite if not known


def largest_that_fits(low: int, high: int, attempt: Callable[[int], Trial]) -> int | None:
    """Returns the largest value from ``low`` to ``high`` that fits, or None if none does.

    Memory rises almost in a line, so each guess is where the line through the last two trials meets the capacity.
    Where such guesses do not narrow the range, it is halved instead.
    """
    last_value = low
    last_trial = attempt(low)
    if not last_trial.fits:
        return None
    fitting = low
    failing = high + 1
    value = high
    widths: list[int] = []
    while failing - fitting > 1:
        trial = attempt(value)
        if trial.fits:
            fitting = value
        else:
            failing = value
        widths.append(failing - fitting)

        slope = (trial.excess - last_trial.excess) / (value - last_value)
        if 0 < slope < math.inf and not _narrows_slowly(widths):
            guess = int(value - trial.excess / slope)
        else:
            guess = (fitting + failing) // 2
        last_value = value
        last_trial = trial
        value = min(max(guess, fitting + 1), failing - 1)
    return fitting


def _narrows_slowly(widths: list[int]) -> bool:
    """Tells whether the last three trials together did less than one halving would."""
    return len(widths) > 3 and 2 * widths[-1] > widths[-4]

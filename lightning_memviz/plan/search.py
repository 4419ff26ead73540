"""Finds the largest value that fits, in few trials."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Trial(NamedTuple):
    fits: bool
    excess: float  # roughly the bytes beyond the capacity; negative where there is room, and infinite if not known


def largest_that_fits(low: int, high: int, attempt: Callable[[int], Trial]) -> int | None:
    """Memory rises almost in a line, so each guess is where the line through the last two trials meets the capacity.

    Where such guesses do not narrow the range, it is halved instead.
    """
    trials = [(low, attempt(low))]
    if not trials[0][1].fits:
        return None
    fitting, failing, value = low, high + 1, high
    widths: list[int] = []
    while failing - fitting > 1:
        trials.append((value, trial := attempt(value)))
        fitting, failing = (value, failing) if trial.fits else (fitting, value)
        widths.append(failing - fitting)
        (before, earlier), is_slow = trials[-2], len(widths) > 3 and 2 * widths[-1] > widths[-4]
        slope = (trial.excess - earlier.excess) / (value - before)
        guess = int(value - trial.excess / slope) if 0 < slope < math.inf and not is_slow else (fitting + failing) // 2
        value = min(max(guess, fitting + 1), failing - 1)
    return fitting

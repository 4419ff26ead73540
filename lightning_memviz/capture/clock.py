"""Gives our own time marks, and converts them to the time that torch gives its events."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

_READINGS = 5  # of both clocks. The quickest counts, as the thread may be interrupted during any one.

# torch reads the CPU's cycle counter and scales it linearly to wall time. Our marks come from a clock that NTP does
# not adjust either, and are scaled in the same way. So they fall in order among torch's events, at almost no cost.
now: Callable[[], int] = time.perf_counter_ns
if hasattr(time, "CLOCK_MONOTONIC_RAW"):
    now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)


class Clock:
    """Converts ``now()`` to wall time, along the line from its construction to the last call of ``calibrate``."""

    def __init__(self) -> None:
        self._own, self._wall = _both_clocks()
        self._scale = 1.0

    def calibrate(self) -> None:
        own, wall = _both_clocks()
        self._scale = (wall - self._wall) / max(own - self._own, 1)

    def __call__(self, own: int) -> int:
        return self._wall + int((own - self._own) * self._scale)

    def of_many(self, own: list[int]) -> list[int]:
        elapsed = (np.array(own, dtype=np.int64) - self._own) * self._scale
        converted: list[int] = (self._wall + elapsed.astype(np.int64)).tolist()
        return converted


def _both_clocks() -> tuple[int, int]:
    readings = [(now(), time.time_ns(), now()) for _ in range(_READINGS)]
    _, before, wall, after = min((after - before, before, wall, after) for before, wall, after in readings)
    return (before + after) // 2, wall

"""Tells an exception of the user's signal handler from an error of ours. A handler can run between any two lines."""

import traceback
from itertools import pairwise
from types import FrameType

from lightning_memviz.capture.frames import variables


def raise_if_from_a_signal(error: Exception) -> None:
    """Call it first in every ``except`` that would swallow the error or take it for something else."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_was_given(callee, caller) for caller, callee in pairwise(frames)):
        raise error


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    """Python calls a handler with the frame that it interrupted. No other function gets its caller's frame."""
    arguments = (each for value in variables(callee).values() for each in (value if type(value) is tuple else (value,)))
    return any(argument is caller for argument in arguments)

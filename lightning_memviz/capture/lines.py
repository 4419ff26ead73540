"""Follows the innermost line of the user's code on one thread."""

import sys
import traceback
from bisect import bisect_right
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from lightning_memviz.capture.clock import now
from lightning_memviz.capture.torch_private.autograd import is_in_backward, sequence_probe
from lightning_memviz.capture.torch_private.dynamo import hide_from_dynamo
from lightning_memviz.frames import is_model_code
from lightning_memviz.model.origins import NOWHERE, Line, Place, Places

# Python 3.10 copies a frame's variables at each traced line. That keeps tensors alive for longer, and raises the peak.
CAN_TRACE_LINES = sys.version_info >= (3, 11)
MAX_PLACES = 200_000  # in one batch. After that, lines are no longer followed, so that the log's memory is bounded.

TraceFunction = Callable[[FrameType, str, Any], Any]


class LineLog:
    """A line log notes each change of place, with the time and the number of the next autograd node.

    Args:
        alert: While its one item is true, ``on_alert`` is called at each line.
    """

    def __init__(self, alert: list[bool], on_alert: Callable[[], None]) -> None:
        self.log = Places()
        self.place = NOWHERE
        self.follows_lines = CAN_TRACE_LINES
        self.overflowed = False
        self._times = self.log.times
        self._places = self.log.places
        self._numbers = self.log.numbers
        self._outer_places: list[Place] = []
        self._alert = alert
        self._on_alert = on_alert
        self._sequence_nr = sequence_probe()

    def move(self, time: int, number: int, place: Place) -> None:
        self.place = place
        self._times.append(time)
        self._numbers.append(number)
        self._places.append(place)

    def enter(self, time: int, number: int) -> None:
        """A layer or a backward begins. It is at the same line, but is no part of an operator that was running."""
        place = self.place
        self._outer_places.append(place)
        line, operator = place
        if operator:
            place = line, None
        self.move(time, number, place)

    def leave(self, time: int, number: int) -> None:
        if self._outer_places and not self.overflowed:
            self.move(time, number, self._outer_places.pop())
        else:
            self.move(time, number, NOWHERE)

    def origin_of(self, number: int) -> tuple[int, Line | None] | None:
        """Returns when and where this thread made that autograd node, or None if it is older than the batch."""
        position = bisect_right(self._numbers, number) - 1
        if position < 0:
            return None
        line, _ = self._places[position]
        return self._times[position], line

    def on_call(self, frame: FrameType) -> TraceFunction | None:
        """Returns the trace function for a frame of the user's code.

        In backward, only recomputation is followed. A hook or a function's own backward keeps its node's line.
        """
        if not self.follows_lines or (is_in_backward() and not torch.is_grad_enabled()):
            return None
        self._outer_places.append(self.place)
        return self.on_event

    def adopt_running_frames(self) -> None:
        """Follows the user's frames that are already running.

        Python tells only of the frames that begin from now on. A plain loop's own frame is older.
        """
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if is_model_code(frame)]
        for frame in reversed(frames):
            if self.follows_lines and frame.f_trace is None:
                self._outer_places.append(self.place)
                self.place = (frame.f_code.co_filename, frame.f_lineno), None
                frame.f_trace = self.on_event
        self.move(now(), self._sequence_nr(), self.place)

    def close(self) -> Places:
        """Hands over the log, and leaves the calling thread's frames as they were."""
        self.follows_lines = False
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_trace == self.on_event:
                frame.f_trace = None
        log = self.log
        self.log = Places()
        self._times = []
        self._places = []
        self._numbers = []
        self._outer_places = []
        return log

    def on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if not self.follows_lines:
            frame.f_trace = None
        elif event == "line":
            self.place = place = (frame.f_code.co_filename, frame.f_lineno), None
            self._times.append(now())
            self._numbers.append(self._sequence_nr())
            self._places.append(place)
            if len(self._places) > MAX_PLACES:
                self.follows_lines = False
                self.overflowed = True
                self.leave(now(), self._sequence_nr())
            if self._alert[0]:
                self._on_alert()
        elif event == "return":
            self.leave(now(), self._sequence_nr())


for _function in (LineLog.move, LineLog.enter, LineLog.leave, LineLog.on_call, LineLog.on_event, is_in_backward):
    hide_from_dynamo(_function)

"""Counts steps, and decides which batches to trace."""

from collections import Counter
from enum import Enum

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.model.labels import SANITY_CHECK, TRAIN
from lightning_memviz.runtime.options import Options

MAX_BATCHES_A_STEP = 8  # and its last
MAX_RETRACES = 5
CLEARLY_LARGER = 1.25
MAX_BATCHES_TO_FIRST_UPDATE = 128


class Decision(Enum):
    TRACE = 1
    TRACE_IF_LAST = 2  # it is not known beforehand whether this batch ends the step


class Schedule:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.step = 0  # finished so far
        self.batches: Counter[str] = Counter()  # finished so far, by stage
        self._in_step = 0
        self._update_counter: int | None = None
        self._ever_updated = False
        self._largest: dict[str, int] = {}
        self._retraces = 0

    @property
    def is_past_first_steps(self) -> bool:
        return self.step >= self._options.trace_steps

    def decide(self, stage: str, shapes: BatchShapes, adapter: TrainingAdapter) -> Decision | None:
        """None for a batch that is not traced."""
        options, elements = self._options, shapes.elements
        decision = None
        if stage == TRAIN:
            every = options.trace_every_n_steps
            if self.step < options.trace_steps or (every and self.step and not self.step % every):
                last = self._in_step < MAX_BATCHES_A_STEP or adapter.is_last_of_step()
                decision = Decision.TRACE if last else Decision.TRACE_IF_LAST if last is None else None
        elif stage != SANITY_CHECK and self.batches[stage] < options.trace_steps:
            decision = Decision.TRACE

        largest = self._largest.get(stage)
        outgrown = largest is not None and elements > CLEARLY_LARGER * largest
        if decision is None and not outgrown:
            return None
        if outgrown and decision is not Decision.TRACE and self._retraces < MAX_RETRACES:
            self._retraces += 1
            decision = Decision.TRACE
        if decision is Decision.TRACE:
            self._largest[stage] = max(elements, largest or 0)
        return decision

    def has_updated(self, counter: int | None) -> bool:
        """Since the adapter's last update counter. Where it has none, each batch counts as an update."""
        before, self._update_counter = self._update_counter, counter
        return counter is None or counter != before

    def finish_batch(self, stage: str, updated: bool) -> None:
        self.batches[stage] += 1
        if stage != TRAIN:
            return
        self._in_step += 1
        self._ever_updated |= updated
        # Where no update can be observed, each batch is a step.
        if not updated and (self._ever_updated or self.batches[TRAIN] < MAX_BATCHES_TO_FIRST_UPDATE):
            return
        self.step += 1 if self._ever_updated else self._in_step
        self._in_step = 0

"""Counts steps, and decides which batches to trace."""

import time
from collections import Counter
from enum import Enum

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.model.labels import SANITY_CHECK, TRAIN
from lightning_memviz.runtime.options import Options
from lightning_memviz.runtime.traced_shapes import FAR_LARGER, TracedShapes

MAX_BATCHES_A_STEP = 8  # and its last
MAX_BATCHES_TO_FIRST_UPDATE = 128
MAX_SKIPPED_UPDATES = 64
# Traces that the user did not ask for may take this long, and after that this share of the run.
EXTRA_SECONDS, EXTRA_SHARE = 3.0, 0.01
_FURTHER = 1.25  # into the run than the last trace, while memory grows
_ACCUMULATING = "train, while accumulating"


class Decision(Enum):
    TRACE = 1
    TRACE_IF_LAST = 2  # it is not known beforehand whether this batch ends the step
    EXTRA = 3  # traced because it may set a new peak


class Schedule:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.is_off = False  # then no batch is traced
        self.step = 0  # finished so far
        self.batches: Counter[str] = Counter()  # finished so far, by stage
        self.awaits_real_update = True  # a GradScaler skips the first updates, and the steps count all the same
        self._first_steps = options.trace_steps
        self._in_step = 0
        self._update_counter: int | None = None
        self._ever_updated = False

        self._traced: dict[str, TracedShapes] = {}  # by stage
        self._traced_steady_step = False
        self._untraced: dict[str, list[BatchShapes]] = {}  # the latest that were larger, by stage
        self._repeat_shapes: tuple[str, BatchShapes] | None = None
        self._repeat_index: tuple[str, int | None] | None = None
        self.memory_grows = False  # then each batch holds more than the one before
        self._traced_at: Counter[str] = Counter()  # the count of batches at the last trace, by stage
        self._stage_asked_for: str | None = None
        self._step_asked_for: int | None = None
        self._started, self._extra_seconds = time.monotonic(), 0.0

    @property
    def is_past_first_steps(self) -> bool:
        return self.step >= self._first_steps

    def decide(self, stage: str, batch_idx: int, shapes: BatchShapes, adapter: TrainingAdapter) -> Decision | None:
        """None for a batch that is not traced."""
        if self.is_off:
            return None
        decision = self._as_asked(stage, adapter)
        if stage == self._stage_asked_for:
            self._stage_asked_for = None
            return Decision.EXTRA
        if decision is not Decision.TRACE and self._may_set_a_new_peak(stage, batch_idx, shapes, adapter):
            return Decision.EXTRA
        if decision is not Decision.TRACE and self.memory_grows and self._is_late_enough(stage, batch_idx, adapter):
            return Decision.EXTRA
        return decision

    def note_traced(self, stage: str, shapes: BatchShapes) -> None:
        if stage == TRAIN and not self.awaits_real_update and not self._traced_steady_step:
            # A batch from before the optimizer had its state says little about a later one of that size.
            self._traced_steady_step = True
            self._traced.update((kind, TracedShapes()) for kind in (TRAIN, _ACCUMULATING) if kind in self._traced)
        self._traced_at[stage] = self.batches[stage]
        self._traced.setdefault(self._kind(stage), TracedShapes()).add(shapes)

    def note_extra_cost(self, seconds: float) -> None:
        self._extra_seconds += seconds

    def expect_repeat(self, stage: str, batch_idx: int | None, shapes: BatchShapes) -> None:
        """An untraced batch set a new peak. Trace the next with its shapes, and the next with its index."""
        self._repeat_shapes, self._repeat_index = (stage, shapes), (stage, batch_idx)

    def ask_for_trace(self, stage: str) -> None:
        """Of the next batch of that stage."""
        self._stage_asked_for = stage

    def begin_first_steps(self) -> None:
        self._first_steps, self.awaits_real_update = (
            self._options.trace_steps and self.step + self._options.trace_steps,
            True,
        )

    def trace_next(self, stage: str) -> bool:
        """Of the step or the batch of evaluation that is about to begin. False in the middle of a step."""
        if stage != TRAIN:
            self.ask_for_trace(stage)
        elif not self._in_step:
            self._step_asked_for = self.step
        return stage != TRAIN or not self._in_step

    def larger_untraced(self) -> dict[str, BatchShapes]:
        """By stage, the largest batch that exceeds all that were traced."""
        found = {}
        for stage, batches in self._untraced.items():
            if larger := list(filter(self._traced[stage].is_exceeded_by, batches)):
                found[stage] = max(larger, key=lambda shapes: shapes.elements)
        return found

    def has_updated(self, counter: int | None) -> bool:
        """Since the adapter's last update counter. Where it has none, each batch counts as an update."""
        before, self._update_counter = self._update_counter, counter
        return counter is None or counter != before

    def finish_batch(self, stage: str, *, updated: bool, update_was_skipped: bool) -> None:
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
        self.awaits_real_update &= update_was_skipped and self.step < MAX_SKIPPED_UPDATES
        if self.awaits_real_update and self._first_steps:  # the real update is still to come, and one step after it
            self._first_steps = max(self._first_steps, self.step + 2)

    def _kind(self, stage: str) -> str:
        """The later batches of a step run beside the gradients of its first, so they need more for the same shapes."""
        return _ACCUMULATING if stage == TRAIN and self._in_step else stage

    def _as_asked(self, stage: str, adapter: TrainingAdapter) -> Decision | None:
        if stage != TRAIN:
            is_early = stage != SANITY_CHECK and self.batches[stage] < self._options.trace_steps
            return Decision.TRACE if is_early else None
        every = self._options.trace_every_n_steps
        is_due = self.step == self._step_asked_for or (every and self.step and not self.step % every)
        if self.step >= self._first_steps and not is_due:
            return None
        is_wanted = self._in_step < MAX_BATCHES_A_STEP or adapter.is_last_of_step()
        return Decision.TRACE_IF_LAST if is_wanted is None else Decision.TRACE if is_wanted else None

    def _can_afford_more(self) -> bool:
        return self._extra_seconds < EXTRA_SECONDS + EXTRA_SHARE * (time.monotonic() - self._started)

    def _is_late_enough(self, stage: str, batch_idx: int, adapter: TrainingAdapter) -> bool:
        """The run's last batch is always traced. Earlier ones are while there is time for it."""
        if stage not in self._traced:
            return False
        ends_an_epoch = adapter.batches_left(batch_idx) == 0
        if ends_an_epoch and not adapter.has_another_epoch(0):
            return True
        is_further = self.batches[stage] >= _FURTHER * self._traced_at[stage]
        return (is_further or ends_an_epoch) and self._can_afford_more()

    def _may_set_a_new_peak(self, stage: str, batch_idx: int, shapes: BatchShapes, adapter: TrainingAdapter) -> bool:
        if not (traced := self._traced.get(kind := self._kind(stage))):
            return False
        is_larger = bool(shapes.shapes) and not traced.covers(shapes)  # a plain loop does not show its batch
        if not (is_larger or self._repeat_shapes or self._repeat_index):
            return False
        repeats_shapes, repeats_index = self._repeat_shapes == (stage, shapes), self._repeat_index == (stage, batch_idx)
        if not (is_larger or repeats_shapes or repeats_index):
            return False
        if self._can_afford_more():
            self._repeat_shapes = None if repeats_shapes else self._repeat_shapes
            self._repeat_index = None if repeats_index else self._repeat_index
            return True
        if not traced.is_exceeded_by(shapes):
            return False
        # A jump is rare, and data that is sorted by length peaks at its end. The very last batch may be a short one.
        if traced.is_exceeded_by(shapes, FAR_LARGER) or adapter.batches_left(batch_idx) in (0, 1):
            return True
        earlier = [each for each in self._untraced.get(kind, ()) if not each.fits_in(shapes)]
        self._untraced[kind] = sorted([*earlier, shapes], key=lambda each: each.elements)[-8:]
        return False

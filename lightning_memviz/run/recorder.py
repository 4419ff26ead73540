"""One run on one rank. A front end says what is happening, through ``guard.run``, and the recorder does the rest."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch

from lightning_memviz.analysis.job import Batch, worst_of
from lightning_memviz.analysis.replay import replay
from lightning_memviz.analysis.retention import trace_to_drop
from lightning_memviz.capture import counters
from lightning_memviz.capture.batch import Shapes, describe, glance, size_of
from lightning_memviz.capture.exchange import LAST_ROUND
from lightning_memviz.capture.inventory import Inventory
from lightning_memviz.capture.sources.base import Unsupported
from lightning_memviz.capture.subject import Subject
from lightning_memviz.capture.tracer import Tracer
from lightning_memviz.records import HOST, IN_OPTIMIZER, NOT_MEASURED, TRAIN, Finding, Position, Trace
from lightning_memviz.report import text
from lightning_memviz.run.archive import Archive, new_capture
from lightning_memviz.run.gaps import gaps
from lightning_memviz.run.guard import Guard, warn
from lightning_memviz.run.oom import OutOfMemory
from lightning_memviz.run.options import DEFAULT_WATCH_STEPS, Options
from lightning_memviz.run.points import Points
from lightning_memviz.run.publisher import Publisher
from lightning_memviz.run.schedule import Decision, Schedule
from lightning_memviz.run.warmup import Warmup
from lightning_memviz.run.watch import SEARCH_EVERY, Watch

# How long rank 0 waits for the other ranks' captures.
FIRST_WAIT_SECONDS, LAST_WAIT_SECONDS, FAILURE_WAIT_SECONDS = 5.0, 20.0, 2.0
_MAX_NOTES = 32


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Our many short-lived objects would set off collections that the run would not have had."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recorder:
    def __init__(self, options: Options, rank: int, world_size: int) -> None:
        self._options = options
        self.guard = Guard(self._abandon)
        self.capture = new_capture(rank, world_size)
        self.archive = Archive(self.capture, self.guard)
        self.publisher = Publisher(self.capture, self.archive, self.guard, verbose=options.verbose)
        self.schedule = Schedule(options)
        self.watch = Watch(self.capture, self.schedule)
        self.points = Points(self.capture)
        self._oom: OutOfMemory | None = None
        self._warmup = Warmup()
        self.subject: Subject | None = None
        self.tracer: Tracer | None = None
        # The batch that is running:
        self._stage = ""  # none
        self._batch_idx: int | None = None
        self._shapes: Shapes = []
        self._decision = Decision.TRACE
        self._progress: tuple[int | None, int | None] = (None, None)

        self._watch_every = DEFAULT_WATCH_STEPS
        self._unsupported: Unsupported | None = None
        self._traced = self._round = 0
        self._peaks: dict[int, int] = {}
        self._worst: Batch | None = None
        self._has_published = False
        self._batches_at_attach = 0

    def attach(self, subject: Subject, watch_every: int | None = None) -> None:
        """Until ``finish`` or ``fail``. A run may be attached again, to test after a fit."""
        self.subject = subject
        self._watch_every = self._options.log_every_n_steps or watch_every or DEFAULT_WATCH_STEPS
        self._batches_at_attach = self.schedule.batches.total()
        self._round += 2
        self.capture.finished = False
        self._oom = OutOfMemory(subject, self.guard)

    def batch_start(self, stage: str, batch: Any, batch_idx: int) -> None:
        if self.tracer:
            self.drop_batch()
        self._stage, self._batch_idx = stage, batch_idx
        self._forget_caught_errors()
        self._shapes, elements = glance(batch)
        if self.subject and (decision := self.schedule.decide(stage, elements, self.subject)):
            self._start_trace(self.subject, batch, decision)

    def mark(self, phase: int) -> None:
        if self.tracer:
            if phase == IN_OPTIMIZER:
                self.tracer.sight_gradients()
            self.tracer.mark(phase)

    def batch_end(self, batch: Any, results: Any, batch_idx: int | None = None) -> None:
        stage, subject, schedule = self._stage, self.subject, self.schedule
        if not stage or not subject:
            return
        self._forget_caught_errors()
        updated = stage == TRAIN and schedule.has_updated(subject.update_mark())
        if self.tracer:
            with _collector_paused():
                if batch is not None:  # with `dataloader_iter`, the batch is known only now
                    self._batch_idx, self._shapes = batch_idx, glance(batch)[0]
                if updated or self._decision is Decision.TRACE:
                    self._keep_trace(self.tracer, batch, results, complete=True)
                self.drop_batch()
        else:
            self._warmup.is_first(subject.device, stage, self._shapes)
        self._stage = ""

        step = schedule.step
        step_ended = schedule.finish_batch(stage, updated)
        count = schedule.batches[stage]
        if not count % SEARCH_EVERY:
            self.watch.after_batch(subject, count)
            self.archive.save_state()
        watching = step_ended and not schedule.step % self._watch_every
        if watching or (stage != TRAIN and not count % self._watch_every):
            self.watch.read(subject, stage, step)
        if step_ended and not self._has_published and self._traced and schedule.step >= self._options.trace_steps:
            self._has_published = True
            self._publish(self._round, FIRST_WAIT_SECONDS)
        elif watching:
            self.publisher.scalars(self._worst)

    def drop_batch(self) -> None:
        """The batch is over, whether or not we were told of its end."""
        tracer, self.tracer, self._stage = self.tracer, None, ""
        if tracer:
            tracer.release()

    def epoch_start(self) -> None:
        if self.subject:  # a resume or a callback may have changed the weights since
            self.schedule.has_updated(self.subject.update_mark())

    def epoch_edge(self, ended: str | None) -> None:
        self.drop_batch()
        if self.subject and self.schedule.batches:
            self.watch.at_epoch_edge(self.subject, ended)
            self.archive.save_state()

    def point(self, label: str) -> None:
        if self.subject:
            self.points.add(label, self.schedule.step, self.subject, self.tracer)
            self.archive.save_state(now=True)
            self.publisher.write_log()

    def finish(self) -> None:
        self.drop_batch()
        has_news = self.schedule.batches.total() > self._batches_at_attach or self.capture.points
        self.capture.finished = True
        if self.subject and (has_news or self.capture.world_size > 1):  # other ranks may have had batches
            self.watch.search(self.subject)
            self._publish(self._round + 1, LAST_WAIT_SECONDS)
        self._detach()

    def fail(self, exception: BaseException) -> None:
        if not self.subject:
            return
        ran_out = self.explain_failure(exception)
        self.drop_batch()
        if ran_out:
            self.watch.search(self.subject)
        self.capture.finished = True
        if ran_out or self.schedule.batches:
            self._publish(self._round + 1, FAILURE_WAIT_SECONDS)
        self._detach()

    def explain_failure(self, exception: BaseException | None) -> bool:
        """If the run ran out of memory, print and save the post-mortem. ``exception`` is None where it is not known."""
        self.archive.join(0)
        if not self.subject or not self._oom or not (evidence := self._oom.evidence(exception)):
            return False
        position = self._position(self.subject.progress()) if self._stage else None
        shapes = describe(self._known_shapes())
        trace = self._keep_trace(self.tracer, None, None, complete=False) if self.tracer else None
        self.drop_batch()
        finding = evidence.post_mortem(self.capture, position, shapes, trace)
        self.capture.findings.append(finding)
        text.show(f"\n{text.post_mortem(finding, self.capture.world_size)}", sys.stderr)
        self.archive.save_state(now=True)
        return True

    def _forget_caught_errors(self) -> None:
        if self._oom:
            self._oom.forget()

    def _start_trace(self, subject: Subject, batch: Any, decision: Decision) -> None:
        self._decision, self._progress = decision, subject.progress()
        with _collector_paused():
            self.tracer = Tracer(Inventory(subject), self._unsupported, self.guard.protect)
            self.tracer.start(batch)

    def _keep_trace(self, tracer: Tracer, batch: Any, results: Any, *, complete: bool) -> Trace:
        capture = self.capture
        recording = tracer.stop(batch, results)
        position = self._position(self._progress)
        trace = Trace(self._traced, position, replay(recording, complete=complete), tracer.inventory.layers.compiled)
        trace.complete = complete
        trace.warmup = self._warmup.is_first(tracer.inventory.subject.device, self._stage, self._known_shapes())
        capture.setup.expandable_segments |= any(events.expandable for events in recording.allocations.values())
        self._traced += 1
        capture.traces.append(trace)
        self.points.refine(trace)

        batches = [Batch.of(capture, trace, ledger) for ledger in trace.ledgers]
        main = worst_of(batches) or batches[0]
        self._worst = worst_of(filter(None, (self._worst, main)))
        self.watch.host_peak = max([self.watch.host_peak, *(b.held for b in batches if b.ledger.device == HOST)])
        self._describe(tracer.inventory)
        for location, message in gaps(tracer, main):
            self._note(location, message)
        if isinstance(tracer.unheard, Unsupported) and not self._unsupported:
            self._unsupported = tracer.unheard
            warn(f"{tracer.unheard}. Only the census is taken from here on.")

        self._peaks[trace.index] = main.held
        if dropped := trace_to_drop(capture.traces, self._peaks):
            capture.traces = [each for each in capture.traces if each is not dropped]
            del self._peaks[dropped.index]
        self.archive.save_trace(trace, dropped)
        return trace

    def _position(self, progress: tuple[int | None, int | None]) -> Position:
        return Position(self._stage, self.schedule.step, *progress, self._batch_idx, size_of(self._known_shapes()))

    def _known_shapes(self) -> Shapes:
        return (self.tracer and self.tracer.first_call) or self._shapes

    def _describe(self, inventory: Inventory) -> None:
        subject, setup = inventory.subject, self.capture.setup
        setup.model, setup.strategy, setup.torch_version = subject.name, subject.strategy(), str(torch.__version__)
        setup.device = str(subject.device)
        setup.capacity_bytes = setup.capacity_bytes or counters.capacity(subject.device)
        if subject.optimizers() or not setup.optimizers:
            inventory.describe(setup)

    def _note(self, location: str, message: str) -> None:
        finding = Finding(NOT_MEASURED, self.capture.rank, location, None, message)
        if finding not in self.capture.findings and len(self.capture.findings) < _MAX_NOTES:
            self.capture.findings.append(finding)

    def _publish(self, round_: int, wait: float) -> None:
        self.archive.join()
        if self.subject and not self.capture.setup.model:
            self._describe(Inventory(self.subject))
        if self.capture.rank:
            self.publisher.scalars(self._worst)
        self.archive.hand_in(round_)
        if self.capture.rank == 0:
            self.archive.gather(round_, wait)
            self.publisher.scalars(self._worst)
            self.publisher.publish(self.archive.job())

    def _detach(self) -> None:
        """The user may keep the callback long after the model."""
        if self._oom:
            self._oom.close()
        self.subject = self._oom = None
        self.publisher.loggers, self.publisher.logger_step = (), int

    def _abandon(self, cause: str) -> None:
        try:
            self.drop_batch()
        finally:
            self._detach()
        self._note("", f"Nothing was measured after an error at step {self.schedule.step}: {cause}")
        self.archive.hand_in(LAST_ROUND)

"""Brings the ranks' results together, and has rank 0 deliver them to the files, the loggers and the terminal."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from lightning_memviz import loggers
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.findings import diagnose
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import ACTIVATIONS, GRADIENTS, OPTIMIZER, PARAMETERS
from lightning_memviz.model.run import Capture, Finding
from lightning_memviz.model.units import MIB
from lightning_memviz.report import text
from lightning_memviz.runtime.archive import WRITING, Archive
from lightning_memviz.runtime.guard import Guard
from lightning_memviz.runtime.options import Options
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import LOG, REPORT
from lightning_memviz.store.reader import read_run

_AT_PEAK = {"parameters": PARAMETERS, "gradients": GRADIENTS, "optimizer": OPTIMIZER, "activations": ACTIVATIONS}


class Occasion(Enum):
    FIRST_STEPS = 1
    END = 2
    FAILURE = 3


# How long rank 0 waits for the other ranks' captures.
WAIT_SECONDS = {Occasion.FIRST_STEPS: 5.0, Occasion.END: 20.0, Occasion.FAILURE: 2.0}


class Publisher:
    def __init__(self, capture: Capture, options: Options, guard: Guard) -> None:
        self._capture, self._options, self._guard = capture, options, guard
        self.archive = Archive(capture, guard)
        self.has_published = False  # after the first steps
        self._starts = 0
        self._shown: int | None = None  # the peak that the summary gave

    def start(self, adapter: TrainingAdapter) -> None:
        """At the start of each fit, validate, test or predict of the run."""
        self._starts += 1
        if self._starts == 1:
            self.archive.open(self._options.folder, adapter)

    def log_scalars(self, adapter: TrainingAdapter, worst: TracedBatch | None) -> None:
        """Every rank posts its own, and rank 0 logs the largest of those that have arrived."""
        values = _scalars(worst, self._capture)
        if self.archive.exchange:
            values = self.archive.exchange.maxima(values)
        if self._capture.rank == 0 and values:
            for logger in adapter.loggers():
                with self._guard.attempt(_logging_to(logger)):
                    logger.log_metrics(dict(values), step=adapter.logger_step())

    def publish(self, adapter: TrainingAdapter, occasion: Occasion, worst: TracedBatch | None) -> None:
        # Each start has two rounds, which all ranks number alike: one after the first steps, and one at the end.
        round_ = 2 * self._starts + (occasion is not Occasion.FIRST_STEPS)
        self.has_published |= occasion is Occasion.FIRST_STEPS
        if self._capture.rank:
            self.log_scalars(adapter, worst)
        self.archive.send(round_)
        if self._capture.rank == 0:
            self.archive.gather(round_, WAIT_SECONDS[occasion])
            self.log_scalars(adapter, worst)
            self._deliver(adapter, self.archive.job())

    def _deliver(self, adapter: TrainingAdapter, job: Job) -> None:
        # pandas and pyecharts load on rank 0 alone.
        from lightning_memviz.loggers.delivery import Delivery
        from lightning_memviz.report.outputs import Outputs

        outputs = Outputs(job)
        folder, report = self.archive.folder, None
        if folder:
            with self._guard.attempt(WRITING):
                outputs.write(folder)
                report = str(folder / REPORT)
        for logger in adapter.loggers():
            with self._guard.attempt(_logging_to(logger)):
                loggers.deliver(logger, Delivery(outputs, folder, adapter.logger_step()))
        if self._options.verbose:
            self._show(job, outputs.findings, report)

    def write_log(self) -> None:
        if self.archive.folder and self._capture.rank == 0:
            job = Job([self._capture], whole=False)
            with self._guard.attempt(WRITING):
                (self.archive.folder / LOG).write(text.as_bytes(text.log(job, diagnose(job))))

    def _show(self, job: Job, findings: Sequence[Finding], report: str | None) -> None:
        """The summary once; later, one line if the peak has risen since."""
        peak = job.worst.held if job.worst else 0
        if self._shown is None:
            text.show(f"\n{text.summary(job, [each for each in findings if each.code != 'oom'], report)}")
        elif job.worst and job.worst.trace.complete and peak > 1.01 * self._shown:
            text.show(f"\nlightning_memviz: later, {text.headline(job, job.worst)}")
        else:
            return
        self._shown = peak if job.worst else None


def publish_saved(location: str) -> None:
    """Make the files from the captures that a run left when it ended without making them."""
    from lightning_memviz.report.outputs import Outputs

    with Guard(lambda cause: None).attempt(WRITING):
        folder = FsPath.of(location)
        captures, problems = read_run(folder)
        if captures:
            Outputs(Job(captures, problems)).write(folder)


def _scalars(worst: TracedBatch | None, capture: Capture) -> dict[str, float]:
    sizes: dict[str, int | None] = {}
    if worst and worst.peak is not None:
        sizes["peak"] = worst.peak
        sizes.update((f"{name}_at_peak", worst.by_category[category]) for name, category in _AT_PEAK.items())
    if capture.history:
        sample = capture.history[-1]
        sizes["allocated"], sizes["reserved"] = sample.allocated_bytes, sample.reserved_bytes
        sizes["device_used"], sizes["host_rss"] = sample.device_used_bytes, sample.host_rss_bytes
    return {f"memory/{name}_mib": size / MIB for name, size in sizes.items() if size is not None}


def _logging_to(logger: Any) -> str:
    return f"log to {type(logger).__name__}"

"""Rank 0's deliveries: the files, the loggers and the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_memviz import loggers
from lightning_memviz.analysis import integrity
from lightning_memviz.analysis.findings import diagnose
from lightning_memviz.analysis.job import Batch, Job
from lightning_memviz.records import ACTIVATIONS, GRADIENTS, OPTIMIZER, PARAMETERS, Capture, Finding
from lightning_memviz.report import text
from lightning_memviz.run.archive import WRITING, Archive
from lightning_memviz.run.guard import Guard
from lightning_memviz.store.files import Place
from lightning_memviz.store.folder import LOG, REPORT
from lightning_memviz.store.reader import read_run
from lightning_memviz.units import MIB

_AT_PEAK = {"parameters": PARAMETERS, "gradients": GRADIENTS, "optimizer": OPTIMIZER, "activations": ACTIVATIONS}


class Publisher:
    def __init__(self, capture: Capture, archive: Archive, guard: Guard, *, verbose: bool) -> None:
        self._capture, self._archive, self._guard, self._verbose = capture, archive, guard, verbose
        self.loggers: Sequence[Any] = ()
        self.logger_step: Callable[[], int] = int
        self._shown: int | None = None  # the peak that the summary gave

    def scalars(self, worst: Batch | None) -> None:
        """Every rank posts its own; rank 0 logs the largest of those that have arrived."""
        values = _scalars(worst, self._capture)
        if self._archive.exchange:
            values = self._archive.exchange.maxima(values)
        if self._capture.rank == 0 and values:
            for logger in self.loggers:
                with self._guard.attempt(_logging_to(logger)):
                    logger.log_metrics(dict(values), step=self.logger_step())

    def publish(self, job: Job) -> None:
        # pandas and pyecharts load on rank 0 alone.
        from lightning_memviz.loggers.delivery import Delivery
        from lightning_memviz.report.outputs import Outputs

        outputs = Outputs(job)
        folder, report = self._archive.folder, None
        if folder:
            with self._guard.attempt(WRITING):
                outputs.write(folder)
                report = str(folder / REPORT)
        for logger in self.loggers:
            with self._guard.attempt(_logging_to(logger)):
                loggers.deliver(logger, Delivery(outputs, folder, self.logger_step()))
        if self._verbose:
            self._show(job, outputs.findings, report)

    def write_log(self) -> None:
        if self._archive.folder and self._capture.rank == 0:
            job = Job([self._capture], whole=False)
            with self._guard.attempt(WRITING):
                (self._archive.folder / LOG).write(text.as_bytes(text.log(job, diagnose(job))))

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

    folder = Place.of(location)
    captures, problems = read_run(folder, integrity.check)
    if captures:
        Outputs(Job(captures, problems)).write(folder)


def _scalars(worst: Batch | None, capture: Capture) -> dict[str, float]:
    sizes: dict[str, int | None] = {}
    if worst and worst.peak is not None:
        sizes["peak"] = worst.peak
        sizes.update((f"{name}_at_peak", worst.by_category[category]) for name, category in _AT_PEAK.items())
    if capture.history:
        reading = capture.history[-1]
        sizes["allocated"], sizes["reserved"] = reading.allocated_bytes, reading.reserved_bytes
        sizes["device_used"], sizes["host_rss"] = reading.device_used_bytes, reading.host_rss_bytes
    return {f"memory/{name}_mib": size / MIB for name, size in sizes.items() if size is not None}


def _logging_to(logger: Any) -> str:
    return f"log to {type(logger).__name__}"

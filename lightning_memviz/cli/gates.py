"""These commands judge or list runs by their peak: `check`, and `summary --all`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_memviz.analysis.comparison import Comparison
from lightning_memviz.cli.opening import open_run, warn_of_damage
from lightning_memviz.cli.output import print_result
from lightning_memviz.errors import MemvizError
from lightning_memviz.loading import every_run, open_job
from lightning_memviz.model.job import Job
from lightning_memviz.model.units import format_size, parse_size, parse_tolerance, printable
from lightning_memviz.report import verdicts
from lightning_memviz.store.files import FsPath


class _Listed(NamedTuple):
    run: str
    peak_bytes: int | None = None
    out_of_memory: bool = False
    plan: bool = False
    error: str | None = None


def check(arguments: Namespace) -> int:
    if arguments.max_peak is None and arguments.baseline is None:
        raise MemvizError("check needs --max-peak or --baseline")
    if arguments.tolerance is not None and arguments.baseline is None:
        raise MemvizError("--tolerance goes with --baseline")
    limits = []
    if arguments.max_peak is not None:
        limits.append(parse_size(arguments.max_peak))
    baseline = None
    if arguments.baseline is not None:
        baseline, _ = open_run(arguments.baseline, arguments)
        before = _known_peak(baseline, "the baseline")
        limits.append(before + parse_tolerance(arguments.tolerance or "0", before))
    if arguments.all:
        return _check_all(arguments, min(limits))
    return _check_one(arguments, min(limits), baseline)


def list_runs(arguments: Namespace) -> int:
    if arguments.budget is not None:
        raise MemvizError("--budget is for one run, and cannot go with --all")
    runs = list(_runs(arguments.run))
    lines = (_line(run, arguments.run) for run in runs)
    return print_result(arguments, {"runs": [run._asdict() for run in runs]}, "\n".join(lines))


def _check_one(arguments: Namespace, limit: int, baseline: Job | None) -> int:
    job, source = open_run(arguments.run, arguments)
    warn_of_damage(job)
    peak = _known_peak(job, str(source))
    comparison = None
    grew = []
    if baseline and _has_a_traced_peak(baseline) and _has_a_traced_peak(job):
        comparison = Comparison.of(baseline, job)
        grew = [row.as_dict() for row in comparison.rows if row.delta_bytes > 0]
    ran_out = job.failure is not None  # its peak is only how far it got
    passed = peak <= limit and not ran_out
    data = {
        "ok": passed,
        "plan": job.plan is not None,
        "peak_bytes": peak,
        "limit_bytes": limit,
        "out_of_memory": ran_out,
        "grew": grew,
    }
    print_result(arguments, data, verdicts.check(job, peak, limit, comparison, ran_out=ran_out))
    if not passed:
        return 1
    return 0


def _has_a_traced_peak(job: Job) -> bool:
    return job.worst is not None and job.worst.peak is not None


def _check_all(arguments: Namespace, limit: int) -> int:
    """Checks every run. One with no peak to judge does not pass."""
    runs = list(_runs(arguments.run))
    failed = [run for run in runs if run.out_of_memory or (run.peak_bytes or 0) > limit]
    unknown = [run for run in runs if run.error and run not in failed]
    marks = {**dict.fromkeys(failed, "FAILED"), **dict.fromkeys(unknown, "UNKNOWN")}
    lines = [f"{marks.get(run, 'OK'):<7} {_line(run, arguments.run)}" for run in runs]
    lines.append(f"{len(runs) - len(marks)} of {len(runs)} runs are within the limit of {format_size(limit)}.")
    rows: list[dict[str, Any]] = [{**run._asdict(), "ok": run not in marks} for run in runs]
    print_result(arguments, {"ok": not marks, "limit_bytes": limit, "runs": rows}, "\n".join(lines))
    if failed:
        return 1
    if unknown:
        return 2
    return 0


def _runs(path: str) -> Iterator[_Listed]:
    """Yields each run below the path. A run that cannot be read hides no other."""
    folders = every_run(path)
    for folder in folders:
        try:
            job, _ = open_job(str(folder))
        except MemvizError as error:
            if not folder.is_folder():
                raise
            yield _Listed(str(folder), error=str(error))
        else:
            warn_of_damage(job)
            problem = None
            if not job.peak_bytes:
                problem = "it has no measured peak"
            yield _Listed(str(folder), job.peak_bytes, job.failure is not None, job.plan is not None, problem)


def _line(run: _Listed, parent: str) -> str:
    peak = ""
    if run.peak_bytes is not None:
        peak = format_size(run.peak_bytes)
    name = run.run.removeprefix(f"{FsPath.of(parent)}/")
    line = f"{peak:>11}  {name}"
    if run.out_of_memory:
        line += " (ran out of memory)"
    if run.plan:
        line += " (a plan)"
    if run.error:
        line += f" ({run.error})"
    return printable(line)


def _known_peak(job: Job, name: str) -> int:
    return job.peak_bytes or job.measured_worst(name).held

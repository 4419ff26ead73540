"""The terminal summary and ``memory.log``."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, TextIO

from lightning_memviz.analysis.largest import held_blocks, largest_layers, largest_tensors
from lightning_memviz.findings.budget import to_fit
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import CATEGORIES, HOST, NOT_MEASURED, OOM
from lightning_memviz.model.units import MIB, format_ranks, format_share, format_size, layer_label, printable
from lightning_memviz.model.view import TableView
from lightning_memviz.report.sentences import Message, fix
from lightning_memviz.report.sentences.budget import way_to_fit, where_it_would_fail
from lightning_memviz.report.sentences.failure import UNKNOWN_NEIGHBOURS, about_neighbours, first_line, like_tensors
from lightning_memviz.report.sentences.plan import outside_torch
from lightning_memviz.report.sentences.savings import waiting_on_the_host
from lightning_memviz.report.sentences.verdict import plan_verdict

_BAR = 24
_CATEGORIES_SHOWN, _LAYERS_SHOWN, _TENSORS_SHOWN, _FINDINGS_SHOWN = 5, 4, 4, 3
_LOG_TREE_LINES = 2000
_MUCH_WAITING = 64 * MIB


class Remark(NamedTuple):
    """A finding, for all the ranks that made it."""

    finding: Message
    ranks: str


def show(text: str, stream: TextIO | None = None) -> None:
    """Print, whatever the terminal's encoding."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if not "█".encode(encoding, "ignore"):
        text = text.replace("█", "#")
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show_on_stderr(text: str) -> None:
    if sys.stderr:  # it is None in a job that was started with it closed
        show(text, sys.stderr)


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def headline(job: Job, batch: TracedBatch) -> str:
    """The answer in a sentence, without its capital."""
    position, device = batch.trace.position, printable(batch.table.device)
    rank = f"rank {batch.rank}, " if job.world_size > 1 else ""
    when = f"{rank}{printable(position.stage)} step {position.step}"
    when += " (cuDNN's warm-up)" if batch.trace.warmup else ""
    if batch.peak is None:
        return f"the peak on {device} was not measured; a tensor scan found {format_size(batch.held)} ({when})"
    whole = "host memory" if batch.table.device == HOST else "the device"
    share = _share(job, batch.peak, batch.capacity, whole)
    return f"peak {format_size(batch.peak)} on {device}{share} at {when}, {peak_location(batch)}"


def run_headline(job: Job) -> str:
    """The same for the whole run, whose peak may lie outside the traced batches."""
    if not (peak := job.untraced_peak):
        return headline(job, job.worst) if job.worst else "no batch was traced"
    setup, rank = peak.capture.setup, f" of rank {peak.capture.rank}" if job.world_size > 1 else ""
    share = _share(job, peak.size, setup.capacity_bytes)
    return f"peak {format_size(peak.size)} on {printable(setup.device)}{rank}{share} {printable(peak.when)}"


def _share(job: Job, size: int, capacity: int | None, whole: str = "the device") -> str:
    """Tensors are only a part of what must fit, so their share would mislead beside a verdict or a failure."""
    return f" ({format_share(size, capacity)} of {whole})" if capacity and not (job.plan or job.failure) else ""


def failure_headline(job: Job) -> str | None:
    if not (failure := job.failure):
        return None
    rank, at = f"rank {failure.rank}" if job.world_size > 1 else "", failure.position
    where = ", ".join(filter(None, [rank, f"{at.stage} step {at.step}" if at else ""]))
    return printable(first_line(failure).removesuffix(".") + (f" ({where})." if where else "."))


def peak_location(batch: TracedBatch) -> str:
    if batch.trace.is_epoch_end and not batch.peak_layer:
        return "at the end of the epoch"
    layer = f" of {printable(batch.peak_layer)}" if batch.peak_layer else ""
    return f"in {batch.peak_phase}{layer}" if batch.peak_phase != "other" else "outside forward, backward and optimizer"


def summary(job: Job, findings: Sequence[Message], report: str | None, *, brief: bool = True) -> str:
    worst = job.worst
    lines = [*filter(None, [plan_verdict(job)]), f"lightning_memviz: {failure_headline(job) or run_headline(job)}"]
    if failure_headline(job):
        lines.append(f"  Until then: {run_headline(job)}")
    if job.untraced_peak and worst:
        lines.append(f"  That moment was not traced. The largest traced batch: {headline(job, worst)}")
    if worst:
        lines += [*_categories(worst), *_reserved(job, worst), *_waiting(worst)]
        lines += ["  Largest layers:", *layer_lines(worst, _LAYERS_SHOWN), *_tensors(worst)]
    if len(job.worst_by_rank) > 1 and worst:
        least = min(job.worst_by_rank, key=lambda batch: batch.held)
        spread = "all alike" if least.held == worst.held else f"the lowest is rank {least.rank}"
        lines.append(f"  Peaks of {len(job.worst_by_rank)} ranks: {spread}, at {format_size(least.held)}")
    remarks = condense(findings)
    # What was not measured is never left out: it qualifies the figures above.
    shown = [each for n, each in enumerate(remarks) if n < _FINDINGS_SHOWN or each.finding.code == NOT_MEASURED]
    shown = shown if brief else remarks
    lines += [f"  {_remark(job, each)}" for each in shown]
    if len(remarks) > len(shown):
        lines.append(f"  ...and {len(remarks) - len(shown)} more in the report")
    if report:
        lines.append(f"  Report: {printable(report)}")
    if job.plan or any(each.code == OOM for each in findings):
        lines += next_steps(job)
    return "\n".join(lines)


def next_steps(job: Job) -> list[str]:
    """For a job that does not fit. The changes that `plan --fix` has confirmed take the place of the replay's."""
    if job.plan and job.plan.fix:
        return ["", *fix.lines(job.plan.fix)]
    return ["", *where_it_would_fail(job), *way_to_fit(job, way)] if (way := to_fit(job)) else []


def post_mortem(finding: Message, world_size: int) -> str:
    rank = f" rank {finding.rank}:" if world_size > 1 else ""
    return f"lightning_memviz:{rank} {_indented(finding.text, '  ')}"


def log(job: Job, findings: Sequence[Message]) -> str:
    sections = [summary(job, findings, None, brief=False)]
    if job.worst:
        lines = job.worst.tree().to_text().splitlines()
        if len(lines) > _LOG_TREE_LINES:
            lines[_LOG_TREE_LINES:] = [f"...and {len(lines) - _LOG_TREE_LINES:,} more layers, in layers.csv"]
        sections.append("\n".join(["At the peak:" if job.worst.table.measured else "From the tensor scans:", *lines]))
    for capture in job.captures:
        for point in capture.points:
            title = f"Point '{printable(point.label)}' (rank {capture.rank}, step {point.step}):"
            sections.append("\n".join([title, *map(printable, point.lines)]))
    return "\n\n".join(sections) + "\n"


def condense(findings: Sequence[Message]) -> list[Remark]:
    """On a thousand ranks, the same finding comes a thousand times."""
    groups: dict[tuple[str, str, str], list[Message]] = {}
    for finding in findings:
        detail = finding.text if finding.code == NOT_MEASURED else ""
        groups.setdefault((finding.code, finding.location, detail), []).append(finding)
    ranks = ({each.rank for each in group if each.rank is not None} for group in groups.values())
    return [Remark(group[0], format_ranks(on) if on else "") for group, on in zip(groups.values(), ranks, strict=True)]


def layer_lines(batch: TracedBatch, count: int) -> list[str]:
    rows = largest_layers(TableView(batch.table), batch.peak_event, count, folded=True)
    names = [printable(layer_label(row.name)) + (f" (x{row.copies})" if row.copies > 1 else "") for row in rows]
    width = max([13, *map(len, names)])
    return [
        f"    {name:<{width}} {format_size(row.size):>10} {format_share(row.size, batch.held):>4}  "
        + ("retained" if row.category == "retained" else f"mostly {row.category}")
        for name, row in zip(names, rows, strict=True)
    ]


def _tensors(batch: TracedBatch) -> list[str]:
    """If the largest are all weights and their like, the last row is the largest that a line of code made."""
    found = largest_tensors(held_blocks(TableView(batch.table), batch.peak_event), None)
    rows = found[:_TENSORS_SHOWN]
    if (made := next((each for each in found if each.source), None)) and made not in rows:
        rows[-1] = made
    return ["  Largest tensors:", *(f"    {printable(like_tensors(row))}" for row in rows)] if rows else []


def _categories(batch: TracedBatch) -> list[str]:
    rows = sorted(((n, s) for n, s in zip(CATEGORIES, batch.by_category, strict=True) if s), key=lambda row: -row[1])
    if len(rows) > _CATEGORIES_SHOWN + 1:
        rest = rows[_CATEGORIES_SHOWN:]
        rows[_CATEGORIES_SHOWN:] = [(f"{len(rest)} more", sum(size for _, size in rest))]
    lines = (
        f"    {name:<13} {format_size(size):>10} {format_share(size, batch.held):>4}  "
        + "█" * round(_BAR * size / batch.held)
        for name, size in rows
    )
    return [line.rstrip() for line in lines]


def _reserved(job: Job, batch: TracedBatch) -> list[str]:
    if plan := job.plan:
        allowance, needed = format_size(plan.allowance_bytes), format_size(plan.reserved_bytes + plan.allowance_bytes)
        reserved_at_most = f"  Reserved by torch: {format_size(plan.reserved_bytes)} at most"
        return [f"{reserved_at_most}; with {allowance} for {outside_torch(plan)}, the job needs {needed}"]
    reserved, outside = batch.run_reserved, batch.table.outside
    if reserved is None or job.failure:  # the post-mortem has the figures of its own moment
        return []
    line = f"  Reserved by torch: {format_size(reserved)}{_share(job, reserved, batch.capacity)}"
    neighbours = batch.capture.setup.neighbour_bytes
    if not outside:
        return [line]
    total = format_size(reserved + outside)
    if neighbours is None:
        line += f"; with the CUDA context and all else, the device had {total} in use"
        return [line, f"  {UNKNOWN_NEIGHBOURS}"] if batch.capture.setup.hides_neighbours else [line]
    line += f"; with the CUDA context, this process held {total}"
    if neighbours:
        return [line, f"  {about_neighbours(neighbours)}"]
    return [line]


def _waiting(batch: TracedBatch) -> list[str]:
    waiting = batch.capture.setup.waiting
    return [f"  Also on the host: {waiting_on_the_host(waiting)}"] if waiting and waiting.size >= _MUCH_WAITING else []


def remarks_text(job: Job, findings: Sequence[Message]) -> str:
    return "\n".join(f"lightning_memviz: {_remark(job, each)}" for each in condense(findings))


def _remark(job: Job, remark: Remark) -> str:
    ranks = f" ({remark.ranks})" if job.world_size > 1 and remark.ranks else ""
    return f"{printable(remark.finding.code)}{ranks}: {_indented(remark.finding.text, '    ')}"


def _indented(message: str, indent: str) -> str:
    return f"\n{indent}".join(map(printable, message.split("\n")))

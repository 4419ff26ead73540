"""The text of ``compare``, ``forecast`` and ``check``, and a budget as data."""

from collections.abc import Sequence
from typing import Any

from lightning_memviz.analysis.comparison import Comparison, Difference
from lightning_memviz.analysis.forecast import Forecast
from lightning_memviz.analysis.same_moment import progress
from lightning_memviz.findings.budget import Budget
from lightning_memviz.model.job import Job
from lightning_memviz.model.units import format_size, layer_label, printable
from lightning_memviz.report.sentences import plan_notes, savings
from lightning_memviz.report.sentences.budget import advice
from lightning_memviz.report.sentences.failure import first_line, held_in_all
from lightning_memviz.report.sentences.gaps import about_gap
from lightning_memviz.report.sentences.verdict import plan_outcome, plan_verdict
from lightning_memviz.report.text import layer_lines, peak_location, run_headline

_ROWS = 12


def change(compared: Comparison) -> str:
    a, b, delta = compared.a.held, compared.b.held, compared.delta_bytes
    if any(compared.failures):
        which = "Both runs" if all(compared.failures) else f"The {'first' if compared.failures[0] else 'second'} run"
        return f"{which} ran out of memory, so the peaks cannot be compared."
    if not delta:
        return f"The peak is unchanged, at {format_size(a)}."
    share = f", {delta / a:+.1%}" if a else ""
    verb = "rose" if delta > 0 else "fell"
    return f"The peak {verb} from {format_size(a)} to {format_size(b)} ({format_size(delta, signed=True)}{share})."


def movement(compared: Comparison) -> str:
    if any(compared.failures):
        sizes = f"{format_size(compared.a.held)} before and {format_size(compared.b.held)} after"
        if not compared.is_at_failure:
            return (
                f"The place where it failed was not traced in both, so these are the peaks of earlier batches: {sizes}."
            )
        failed = min((each for each in (compared.a, compared.b) if not each.trace.complete), key=progress)
        where = f"{printable(failed.trace.position.stage)} step {failed.trace.position.step}, {peak_location(failed)}"
        return f"Both are shown at the place where it failed, at {where}: {sizes}."
    if not compared.peak_moved:
        return f"It stays in {compared.a.peak_phase}."
    return f"It moved to another phase: it was {peak_location(compared.a)}, and is now {peak_location(compared.b)}."


def cautions(compared: Comparison) -> list[str]:
    found = []
    sides = zip(("first", "second"), (compared.a, compared.b), compared.failures, compared.untraced_peaks, strict=True)
    for which, batch, failure, untraced in sides:
        if failure:
            found.append(f"The {which} run: {printable(first_line(failure))}")
        if failure and failure.held and failure.held.categories and not compared.is_at_failure:
            found.append(held_in_all(failure.held))
        if plan := batch.capture.setup.plan:
            found.append(f"The {which} run is a plan for {printable(plan.gpu)}: it {plan_outcome(batch.capture)}.")
        if untraced and not compared.is_at_failure:
            found.append(f"The {which} run reached {format_size(untraced)} at a moment that was not traced.")
    return found


def comparison(compared: Comparison) -> str:
    lines = [change(compared), movement(compared), *cautions(compared)]
    if differences := compared.differences:
        lines += ["", "The runs differ in:"]
        lines += [printable(f"  {name}: {a} before, {b} after") for name, (a, b) in differences.items()]
    lines += ["", *_table("By category", compared.by_category(), by_layer=False)]
    if layers := compared.by_layer():
        lines += ["", *_table("By layer", layers)]
    return "\n".join(lines)


def forecast(predicted: Forecast, sizes: Sequence[int], budget: int | None, largest: int | None) -> str:
    small, large = predicted.batch_sizes
    lines = []
    if budget is not None:
        answer = f"The largest batch that fits is {largest}" if largest else "Not even a batch of 1 fits"
        lines.append(f"{answer}, in {format_size(budget)}.")
    lines.append(f"Peak on {printable(predicted.device)}, extended from batch sizes {small} and {large}:")
    for size in sizes:
        low, high = predicted.peak_range(size)
        spread = f"  ({format_size(low)} to {format_size(high)})" if low != high else ""
        lines.append(f"  batch {size:>6}  {format_size(predicted.peak_bytes(size)):>11}{spread}")
    return "\n".join(lines + predicted.notes)


def budget_as_dict(way: Budget) -> dict[str, Any]:
    steps = [
        {"code": remedy.code, "location": remedy.location, "advice": advice(remedy), "peak_bytes": size}
        for remedy, size in way.steps
    ]
    estimates = [{"advice": savings.larger_change(larger), "peak_bytes": size} for larger, size in way.estimates]
    totals = {"floor_bytes": way.floor_bytes, "reached": way.is_reached}
    return {**vars(way), "steps": steps, "estimates": estimates, **totals}


def check(job: Job, peak: int, limit: int, compared: Comparison | None, *, ran_out: bool) -> str:
    if ran_out:
        return "FAILED: the run ran out of memory. `lightning-memviz summary` has the post-mortem."
    if peak <= limit:
        notes = {about_gap(gap) for capture in job.captures for gap in capture.gaps}
        notes.update(note.text for note in plan_notes(job))
        verdict = f"OK: the peak of {format_size(peak)} is within the limit of {format_size(limit)}."
        return "\n".join([verdict, *(f"Note: {printable(note)}" for note in sorted(notes))])
    lines = [f"FAILED: {format_size(peak - limit)} over the limit of {format_size(limit)}: {run_headline(job)}"]
    lines += filter(None, [plan_verdict(job)])
    grew = [row for row in compared.rows if row.delta_bytes > 0] if compared else []
    if grew:
        lines += _table("What grew", grew)
    elif job.worst:
        lines += [
            "Largest layers, in the largest traced batch:" if job.untraced_peak else "Largest layers:",
            *layer_lines(job.worst, _ROWS),
        ]
    return "\n".join(lines)


def _table(title: str, rows: Sequence[Difference], *, by_layer: bool = True) -> list[str]:
    shown = rows[:_ROWS]
    layers = [f"{printable(layer_label(row.layer))}  " if by_layer else "" for row in shown]
    indent = max(map(len, layers), default=0)
    labels = [f"  {layer:<{indent}}{row.category}" for layer, row in zip(layers, shown, strict=True)]
    width = max(map(len, [title, *labels]))
    lines = [f"{title:<{width}} {'before':>11} {'after':>11} {'change':>12}"]
    for label, row in zip(labels, shown, strict=True):
        delta = format_size(row.delta_bytes, signed=True)
        lines.append(f"{label:<{width}} {format_size(row.a_bytes):>11} {format_size(row.b_bytes):>11} {delta:>12}")
    if rest := rows[_ROWS:]:
        lines.append(
            f"  ...and {len(rest)} more, {format_size(sum(row.delta_bytes for row in rest), signed=True)} in all"
        )
    return lines

"""This module writes the text of ``compare``, ``forecast`` and ``check``, and gives a budget as data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_memviz.analysis.comparison import Comparison, Difference
from lightning_memviz.analysis.forecast import Forecast
from lightning_memviz.analysis.same_moment import progress
from lightning_memviz.findings.budget import Budget
from lightning_memviz.model.job import Job
from lightning_memviz.model.units import format_size, layer_label, printable
from lightning_memviz.report.headlines import peak_location, run_headline
from lightning_memviz.report.sentences import changes, plan_notes
from lightning_memviz.report.sentences.budget import advice
from lightning_memviz.report.sentences.failure import first_line, held_in_all
from lightning_memviz.report.sentences.gaps import about_gap
from lightning_memviz.report.sentences.verdict import plan_outcome, plan_verdict
from lightning_memviz.report.text import layer_lines

_ROWS = 12  # of a table in the terminal


class ShownSize(NamedTuple):
    """A size in a sentence stays a figure, so that the page can show it exactly."""

    size: int
    signed: bool = False

    def __str__(self) -> str:
        return format_size(self.size, signed=self.signed)


Sentence = list[str | ShownSize]


def as_text(sentence: Sentence) -> str:
    return "".join(map(str, sentence))


def change(compared: Comparison) -> Sentence:
    if any(compared.failures):
        return [f"{_which_failed(compared)} ran out of memory, so the peaks cannot be compared."]
    before = compared.a.held
    delta = compared.delta_bytes
    if not delta:
        return ["The peak is unchanged, at ", ShownSize(before), "."]
    verb = "rose" if delta > 0 else "fell"
    sentence: Sentence = [f"The peak {verb} from ", ShownSize(before), " to ", ShownSize(compared.b.held)]
    sentence += [" (", ShownSize(delta, signed=True)]
    if before:
        sentence.append(f", {delta / before:+.1%}")
    return [*sentence, ")."]


def _which_failed(compared: Comparison) -> str:
    first, second = compared.failures
    if first and second:
        return "Both runs"
    if first:
        return "The first run"
    return "The second run"


def movement(compared: Comparison) -> Sentence:
    if any(compared.failures):
        return [
            _what_is_shown(compared),
            ShownSize(compared.a.held),
            " before and ",
            ShownSize(compared.b.held),
            " after.",
        ]
    if not compared.peak_moved:
        return [f"It stays in {compared.a.peak_phase}."]
    return [f"It moved to another phase: it was {peak_location(compared.a)}, and is now {peak_location(compared.b)}."]


def _what_is_shown(compared: Comparison) -> str:
    """Says which moment is compared, after a failure. The two sizes follow this text."""
    if not compared.is_at_failure:
        return "The place where it failed was not traced in both, so these are the peaks of earlier batches: "
    cut_short = [batch for batch in (compared.a, compared.b) if not batch.trace.complete]
    failed = min(cut_short, key=progress)
    position = failed.trace.position
    where = f"{printable(position.stage)} step {position.step}, {peak_location(failed)}"
    return f"Both are shown at the place where it failed, at {where}: "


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
    lines = [as_text(change(compared)), as_text(movement(compared)), *cautions(compared)]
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
        if largest:
            lines.append(f"The largest batch that fits is {largest}, in {format_size(budget)}.")
        else:
            lines.append(f"Not even a batch of 1 fits, in {format_size(budget)}.")
    lines.append(f"Peak on {printable(predicted.device)}, extended from batch sizes {small} and {large}:")
    for size in sizes:
        low, high = predicted.peak_range(size)
        line = f"  batch {size:>6}  {format_size(predicted.peak_bytes(size)):>11}"
        if low != high:
            line += f"  ({format_size(low)} to {format_size(high)})"
        lines.append(line)
    return "\n".join(lines + predicted.notes)


def budget_as_dict(way: Budget) -> dict[str, Any]:
    steps = [
        {"code": step.code, "location": step.location, "advice": advice(step, way), "peak_bytes": size}
        for step, size in way.steps
    ]
    return {
        "budget_bytes": way.budget_bytes,
        "peak_bytes": way.peak_bytes,
        "steps": steps,
        "state_bytes": way.state_bytes,
        "estimates": [
            {"advice": changes.larger_change(larger, way.framework), "peak_bytes": size}
            for larger, size in way.estimates
        ],
        "floor_bytes": way.floor_bytes,
        "reached": way.is_reached,
    }


def check(job: Job, peak: int, limit: int, compared: Comparison | None, *, ran_out: bool) -> str:
    if ran_out:
        return "FAILED: the run ran out of memory. `lightning-memviz summary` has the post-mortem."
    if peak <= limit:
        lines = [f"OK: the peak of {format_size(peak)} is within the limit of {format_size(limit)}."]
        lines += [f"Note: {printable(note)}" for note in _notes(job)]
        return "\n".join(lines)
    lines = [f"FAILED: {format_size(peak - limit)} over the limit of {format_size(limit)}: {run_headline(job)}"]
    if verdict := plan_verdict(job):
        lines.append(verdict)
    lines += _where_to_look(job, compared)
    return "\n".join(lines)


def _notes(job: Job) -> list[str]:
    notes = {note.text for note in plan_notes(job)}
    for capture in job.captures:
        notes.update(map(about_gap, capture.gaps))
    return sorted(notes)


def _where_to_look(job: Job, compared: Comparison | None) -> list[str]:
    """Returns the table of what grew, or else the largest layers."""
    if compared:
        grew = [row for row in compared.rows if row.delta_bytes > 0]
        if grew:
            return _table("What grew", grew)
    if not job.worst:
        return []
    title = "Largest layers:"
    if job.untraced_peak:
        title = "Largest layers, in the largest traced batch:"
    return [title, *layer_lines(job.worst, _ROWS)]


def _table(title: str, rows: Sequence[Difference], *, by_layer: bool = True) -> list[str]:
    shown = rows[:_ROWS]
    labels = _labels(shown, by_layer=by_layer)
    width = max(map(len, [title, *labels]))
    lines = [f"{title:<{width}} {'before':>11} {'after':>11} {'change':>12}"]
    for label, row in zip(labels, shown, strict=True):
        delta = format_size(row.delta_bytes, signed=True)
        lines.append(f"{label:<{width}} {format_size(row.a_bytes):>11} {format_size(row.b_bytes):>11} {delta:>12}")
    if rest := rows[_ROWS:]:
        delta = format_size(sum(row.delta_bytes for row in rest), signed=True)
        lines.append(f"  ...and {len(rest)} more, {delta} in all")
    return lines


def _labels(rows: Sequence[Difference], *, by_layer: bool) -> list[str]:
    if not by_layer:
        return [f"  {row.category}" for row in rows]
    layers = [printable(layer_label(row.layer)) for row in rows]
    width = max(map(len, layers), default=0)
    return [f"  {layer:<{width}}  {row.category}" for layer, row in zip(layers, rows, strict=True)]

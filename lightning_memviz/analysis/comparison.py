"""What changed between the peaks of two runs."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memviz.analysis.same_moment import failed_batch, progress, same_moment
from lightning_memviz.analysis.same_names import translate
from lightning_memviz.model.failure import Failure
from lightning_memviz.model.job import Job, TracedBatch, worst_of
from lightning_memviz.model.labels import CATEGORIES
from lightning_memviz.model.names import with_stars
from lightning_memviz.model.view import TableView


class Difference(NamedTuple):
    layer: str
    category: str
    a_bytes: int
    b_bytes: int

    @property
    def delta_bytes(self) -> int:
        return self.b_bytes - self.a_bytes

    def as_dict(self) -> dict[str, object]:
        return {**self._asdict(), "delta_bytes": self.delta_bytes}


@dataclass
class Comparison:
    a: TracedBatch
    b: TracedBatch
    rows: list[Difference]  # the largest change first
    failures: tuple[Failure | None, Failure | None] = (None, None)
    untraced_peaks: tuple[int | None, int | None] = (None, None)  # where one is higher than the batch's
    is_translated: bool = False  # one run's names have parts that the other's lack
    is_at_failure: bool = False  # both batches stand at the place where a run failed, and not at their peaks

    @classmethod
    def of(cls, a: Job, b: Job) -> "Comparison":
        first, second = a.measured_worst("the first run"), b.measured_worst("the second run")
        # Adapters and wrappers add names, so the run with more of them is read in the other's terms.
        shorter, longer = sorted((first, second), key=lambda batch: len(batch.table.layers))
        names = dict(zip(longer.table.layers, translate(longer.table.layers, shorter), strict=True))
        terms = ({}, names) if longer is second else (names, {})
        failed = [each for each in (failed_batch(a), failed_batch(b)) if each]
        sides, is_at_failure = ((a, first), (b, second)), False
        if earliest := min(failed, key=progress, default=None):
            ours, theirs = (
                earliest
                if any(earliest.capture is each for each in job.captures)
                else same_moment(earliest, job, worst, names)
                for job, worst in sides
            )
            if is_at_failure := bool(ours and theirs):
                first, second = ours or first, theirs or second
            else:
                first, second = (worst_of(job.peers_of(worst)) or worst for job, worst in sides)
        before, after = _held(first, terms[0]), _held(second, terms[1])
        rows = [Difference(*key, before[key], after[key]) for key in {**before, **after}]
        return cls(
            first,
            second,
            sorted(rows, key=lambda row: -abs(row.delta_bytes)),
            (a.failure, b.failure),
            (a.untraced_peak and a.untraced_peak.size, b.untraced_peak and b.untraced_peak.size),
            is_translated=any(name != other for name, other in names.items()),
            is_at_failure=is_at_failure,
        )

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        """The settings that both runs recorded, and that differ."""
        before, after = _settings(self.a), _settings(self.b)
        return {name: (was, after[name]) for name, was in before.items() if was and after[name] not in ("", was)}

    @property
    def delta_bytes(self) -> int:
        return self.b.held - self.a.held

    @property
    def peak_moved(self) -> bool:
        return self.a.peak_phase != self.b.peak_phase

    def by_category(self) -> list[Difference]:
        sizes = zip(CATEGORIES, self.a.by_category, self.b.by_category, strict=True)
        rows = [Difference("", category, a, b) for category, a, b in sizes if a or b]
        return sorted(rows, key=lambda row: -abs(row.delta_bytes))

    def by_layer(self) -> list[Difference]:
        """Repeated blocks together (``blocks.*.mlp``), and only what changed."""
        groups: dict[tuple[str, str], list[Difference]] = {}
        for row in self.rows:
            groups.setdefault((with_stars(row.layer), row.category), []).append(row)
        rows = []
        for (pattern, category), members in groups.items():
            changed = [row for row in members if row.delta_bytes]
            before, after = sum(row.a_bytes for row in members), sum(row.b_bytes for row in members)
            rows.append(changed[0] if len(changed) == 1 else Difference(pattern, category, before, after))
        return sorted((row for row in rows if row.delta_bytes), key=lambda row: -abs(row.delta_bytes))


def _settings(batch: TracedBatch) -> dict[str, str]:
    setup, position = batch.capture.setup, batch.trace.position
    return {
        "batch shapes": position.shapes_text,
        "batch size": str(position.batch_size or ""),
        "stage of the peak": position.stage,
        "strategy": setup.strategy,
        "ranks": str(batch.capture.world_size),
        "precision": setup.precision,
        "optimizer": ", ".join(setup.optimizers),
        "device": batch.table.device.partition(":")[0],
        "torch": setup.torch_version,
    }


def _held(batch: TracedBatch, terms: dict[str, str]) -> Counter[tuple[str, str]]:
    names = [terms.get(name, name) for name in batch.table.layers]
    view = TableView(batch.table)
    alive = view.blocks.alive(batch.peak_event)
    held: Counter[tuple[str, str]] = Counter()
    for layer, category, size in zip(
        view.blocks.layer[alive], view.blocks.category[alive], view.blocks.size[alive].tolist(), strict=True
    ):
        held[names[layer], CATEGORIES[category]] += size
    return held

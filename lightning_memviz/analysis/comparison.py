"""What changed between the peaks of two runs."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.labels import CATEGORIES, PARAMETERS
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

    @classmethod
    def of(cls, a: Job, b: Job) -> "Comparison":
        first, second = a.measured_worst("the first run"), b.measured_worst("the second run")
        # Adapters and wrappers add names, so the run with more of them is read in the other's terms.
        if len(second.table.layers) >= len(first.table.layers):
            before, after = _held(first, None), _held(second, first)
        else:
            before, after = _held(first, second), _held(second, None)
        rows = [Difference(*key, before[key], after[key]) for key in {**before, **after}]
        return cls(first, second, sorted(rows, key=lambda row: -abs(row.delta_bytes)))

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
        before: Counter[tuple[str, str]] = Counter()
        after: Counter[tuple[str, str]] = Counter()
        members: dict[tuple[str, str], list[str]] = {}
        for row in self.rows:
            if row.delta_bytes:
                key = (".".join("*" if part.isdigit() else part for part in row.layer.split(".")), row.category)
                before[key] += row.a_bytes
                after[key] += row.b_bytes
                members.setdefault(key, []).append(row.layer)
        rows = [
            Difference(
                names[0] if len(names) == 1 else pattern, category, before[pattern, category], after[pattern, category]
            )
            for (pattern, category), names in members.items()
        ]
        return sorted((row for row in rows if row.delta_bytes), key=lambda row: -abs(row.delta_bytes))


def _held(batch: TracedBatch, terms_of: TracedBatch | None) -> Counter[tuple[str, str]]:
    names = batch.table.layers if terms_of is None else _translate(batch.table.layers, terms_of)
    view = TableView(batch.table)
    alive = view.blocks.alive(batch.peak_event)
    held: Counter[tuple[str, str]] = Counter()
    for layer, category, size in zip(
        view.blocks.layer[alive], view.blocks.category[alive], view.blocks.size[alive].tolist(), strict=True
    ):
        held[names[layer], CATEGORIES[category]] += size
    return held


def _translate(names: list[str], other: TracedBatch) -> list[str]:
    """Each name as the other run has it, leaving out what a wrapper put in.

    ``base_model.model.h.0.q.lora_A.default`` becomes ``h.0.q``. A layer that is simply new keeps its name.
    """
    known = set(other.table.layers)
    view = TableView(other.table)
    weighted = {other.table.layers[layer] for layer in view.blocks.layer[view.blocks.category == PARAMETERS].tolist()}
    parents = {name.rpartition(".")[0] for name in known if name}
    unmoved = (known - parents).intersection(names)  # leaves that both runs have under the same name

    def translate(name: str) -> str:
        if name in known:
            return name
        path = ""
        skipped: list[str] = []
        for part in name.split("."):
            if (longer := f"{path}.{part}" if path else part) in known and not (skipped and longer in unmoved):
                path, skipped = longer, []
            elif part.isdigit() and path in parents:
                return name  # one more block of a stack
            else:
                skipped.append(part)
        if not skipped or (path in weighted and path not in parents):
            return path
        return ".".join(filter(None, [path, *skipped]))

    return [translate(name) for name in names]

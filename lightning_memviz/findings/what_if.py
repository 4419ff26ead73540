"""How much of the peak a change would save, found by replaying the block tables as they would then be."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_memviz.model.blocks import Lifetimes
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.run import Finding
from lightning_memviz.model.units import MIB, format_share, format_size
from lightning_memviz.model.view import TableView

MIN_SHARE = 0.05
MIN_BYTES = 10 * MIB
MIN_BYTES_OF_A_SETTING = MIB  # for a strategy's setting, which will cost as large a share at any scale

Change = Callable[[TracedBatch, TableView], Lifetimes]


@dataclass
class Saving:
    rank: int
    peak: int
    size: int

    def matters(self, floor: int = MIN_BYTES) -> bool:
        return self.size >= max(floor, MIN_SHARE * self.peak)

    def finding(self, code: str, location: str, cause: str, advice: str) -> Finding:
        return Finding(code, self.rank, location, self.size, f"{cause} {advice} {self.sentence()}")

    def sentence(self) -> str:
        return f"That would save {format_size(self.size)}, {format_share(self.size, self.peak)} of the peak."


def saving(job: Job, change: Change) -> Saving:
    """Over all the worst rank's batches, since the peak may just move to another moment or another batch."""
    batches = job.peers_of(job.steady_worst) if job.steady_worst else []
    peak = max((batch.held for batch in batches), default=0)
    after = 0
    for batch in sorted(batches, key=lambda each: -each.held):
        if batch.held > after:
            after = max(after, change(batch, TableView(batch.table)).peak())
    return Saving(job.steady_worst.rank if job.steady_worst else 0, peak, peak - after)

"""The GPU that a plan is for: a card that we know, or that of a real run."""

from dataclasses import dataclass, replace

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.job import Job
from lightning_memviz.model.plan import Allowance
from lightning_memviz.model.units import GIB
from lightning_memviz.plan.gpus import Gpu, gpu_of


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    outside: Allowance | None = None  # in place of the estimate
    lacks_nccl: bool = False  # `outside` is from a run on one GPU

    def allowance(self, communicators: int = 0, *, uses_all_to_all: bool = False) -> Allowance:
        if self.outside and not (self.lacks_nccl and communicators):
            return self.outside
        gpu = self.gpu
        if self.outside:
            gpu = replace(gpu, context=(self.outside.low / GIB, self.outside.high / GIB))
        return gpu.allowance(communicators, uses_all_to_all=uses_all_to_all)


def machine_like(job: Job, name: str, gpu: Gpu | None) -> Machine:
    """With the least capacity of any rank, and the most that any held outside torch."""
    if job.plan:
        raise MemvizError(f"--like {name}: is a plan, and this needs a real run")
    setups = [each.setup for each in job.captures if each.setup.device.startswith("cuda") and each.setup.capacity_bytes]
    outside = [batch.table.outside for batch in job.batches if batch.table.outside is not None]
    if not setups or not outside:
        raise MemvizError(f"--like {name}: this needs a run that traced a batch on a CUDA GPU")
    smallest = min(setups, key=lambda setup: setup.capacity_bytes or 0)
    if not (gpu := gpu or (gpu_of(smallest.card) if smallest.card else None)):
        raise MemvizError(f"--like {name}: this run does not name its card. Give that with --gpu")
    measured = Allowance(max(outside), max(outside), "real run")
    if any(setup.neighbour_bytes is None for setup in setups):
        least = gpu.allowance(min(job.world_size - 1, 1), uses_all_to_all=False).low
        measured = Allowance(min(least, measured.high), measured.high, "shared GPU")
    return Machine(replace(gpu, capacity=smallest.capacity_bytes or 0), measured, job.world_size == 1)

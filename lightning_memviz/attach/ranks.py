"""Tells whether this process is a rank of the job, and which."""

import multiprocessing
import os

import torch

# Launchers tell each process the size of its job in one of these: torchrun, srun, Open MPI and MPICH.
_WORLD_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MAX_TRIAL_CALLS = 8  # scripts try their model once or twice before they join a job. One that goes on works alone.


class RankCheck:
    def __init__(self) -> None:
        self._trial_calls = 0

    def is_a_rank(self, *, has_an_optimizer: bool) -> bool:
        """A child that only runs a model is none, such as a DataLoader worker or one that has yet to join its job."""
        if torch.utils.data.get_worker_info():
            return False
        if has_an_optimizer or _is_distributed():
            return True
        if multiprocessing.parent_process():
            return False
        self._trial_calls += 1
        has_peers = any(os.environ.get(name, "1") != "1" for name in _WORLD_SIZES)
        return not has_peers or self._trial_calls > _MAX_TRIAL_CALLS


def rank_and_world_size() -> tuple[int, int]:
    if _is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()

"""Notes which samples a DataLoader gives, so that two runs with other batch sizes can be compared."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor

from lightning_memviz.plan.training import Data
from lightning_memviz.plan.worker.data.largest import Size
from lightning_memviz.plan.worker.torch_private.loaders import Source, leaves_of

_MAX_SAMPLES = 64  # a change of their order or of their augmentation shows among the first
_FIRST_TOKENS = 4  # of a row, which padding has not reached


class Samples:
    def __init__(self) -> None:
        self._seen = defaultdict[int, Data](Data)  # by the id of the data set
        self._sizes = defaultdict[int, set[Size]](set)  # of its full batches

    def add(self, source: Source, batch: Any) -> None:
        key = id(source.dataset)
        data = self._seen[key]
        tensors = [each for each in leaves_of(batch) if type(each) is Tensor and each.is_cpu and each.dim()]
        if isinstance(batch, Mapping):
            tensors = tensors or [each for each in batch.values() if type(each) is Tensor and each.is_cpu]
            data.has_a_mask |= any("mask" in str(name) for name in batch)
        by_sample = [each for each in tensors if each.shape[:1] == (source.batch_size,)]
        if not by_sample:
            return
        self._sizes[key].add(Size.of(batch))
        data.shapes_vary = len(self._sizes[key]) > 1
        data.first_samples += map(_checksum, by_sample[0][: _MAX_SAMPLES - len(data.first_samples)])

    def of(self, source: Source, limit: float | None, world_size: int) -> Data:
        """``limit`` is the framework's, in batches of an epoch."""
        data = self._seen[id(source.dataset)]
        data.batch_size = source.batch_size
        if source.is_stream or not isinstance(source.sampler, Sized) or not isinstance(source.dataset, Sized):
            return data
        data.batches = int(min(len(source.sampler), limit or math.inf))
        of_this_rank = math.ceil(len(source.dataset) / world_size)
        if isinstance(inner := getattr(source.sampler, "sampler", None), Sized):
            of_this_rank = len(inner)
        data.samples = min(data.batches * data.batch_size, of_this_rank)
        return data


def _checksum(sample: Tensor) -> int:
    """Padding leaves it as it is."""
    if sample.is_floating_point() or sample.dim() > 1:
        return hash(f"{float(sample.double().sum()):.9g}")
    return hash(tuple(sample.flatten()[:_FIRST_TOKENS].tolist()))

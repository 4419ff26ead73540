"""This module tells the batches in which cuDNN may try out its algorithms."""

import torch

from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.shapes import BatchShapes
from lightning_memviz.model.labels import TRAIN

_MAX_SHAPES = 4096  # so that our own memory levels off


class Warmup:
    """With ``cudnn.benchmark``, the first batch of each shape can use far larger workspaces than later ones."""

    def __init__(self) -> None:
        self._seen: set[tuple[bool, str]] = set()

    def is_first(self, adapter: TrainingAdapter, stage: str, shapes: BatchShapes) -> bool:
        """Tells whether this is the first batch of its shapes. Call it once for each batch."""
        if not torch.backends.cudnn.benchmark or adapter.device.type != "cuda":
            return False
        key = (stage == TRAIN, str(shapes))
        is_new = key not in self._seen
        if len(self._seen) < _MAX_SHAPES:
            self._seen.add(key)
        return is_new

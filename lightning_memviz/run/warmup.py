"""Tells the batches in which cuDNN may try out its algorithms."""

import torch

from lightning_memviz.capture.batch import Shapes, describe
from lightning_memviz.records import TRAIN

_MAX_SHAPES = 4096


class Warmup:
    """With ``cudnn.benchmark``, the first batch of each shape can use far larger workspaces than later ones."""

    def __init__(self) -> None:
        self._seen: set[tuple[bool, str]] = set()

    def is_first(self, device: torch.device, stage: str, shapes: Shapes) -> bool:
        """Call it once for each batch."""
        if device.type != "cuda" or not torch.backends.cudnn.benchmark:
            return False
        key = stage == TRAIN, describe(shapes)
        is_new = key not in self._seen
        if len(self._seen) < _MAX_SHAPES:
            self._seen.add(key)
        return is_new

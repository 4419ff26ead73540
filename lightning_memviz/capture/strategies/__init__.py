"""A strategy is a way of distributing a model. We tell them apart by the model itself, whoever wrapped it."""

from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.strategies.base import Strategy
from lightning_memviz.capture.strategies.ddp import DDP
from lightning_memviz.capture.strategies.deepspeed import DeepSpeed
from lightning_memviz.capture.strategies.fsdp1 import FSDP1
from lightning_memviz.capture.strategies.fsdp2 import FSDP2
from lightning_memviz.capture.strategies.tensor_parallel import TensorParallel

__all__ = ["DDP", "LIGHTNING_STRATEGIES", "detect"]

STRATEGIES: tuple[type[Strategy], ...] = (FSDP1, FSDP2, TensorParallel, DDP, DeepSpeed)
LIGHTNING_STRATEGIES = frozenset(strategy.lightning_name for strategy in STRATEGIES)


def detect(layers: Layers) -> list[Strategy]:
    """Returns all strategies that apply, as they can be combined."""
    candidates = (kind(layers) for kind in STRATEGIES)
    return [strategy for strategy in candidates if strategy.applies]

"""A callback that keeps every batch's features. The leak is named while the run is still going."""

import lightning as L
import torch
from tiny_gpt import QUIET, TinyGPT, text

from lightning_memviz import MemoryVizCallback


class FeatureLogger(L.Callback):
    def __init__(self) -> None:
        self.seen: dict[str, list[torch.Tensor]] = {"features": []}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx) -> None:
        with torch.no_grad():
            self.seen["features"].append(pl_module.embedding(batch[0]))


trainer = L.Trainer(callbacks=[FeatureLogger(), MemoryVizCallback()], devices=1, max_epochs=1, **QUIET)
trainer.fit(TinyGPT(depth=1), text(batches=100, batch_size=2))

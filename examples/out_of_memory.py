"""One overlong batch runs out of memory. The post-mortem is printed, and the exception goes on as it was."""

import lightning as L
import torch
from tiny_gpt import QUIET
from torch import nn
from torch.utils.data import DataLoader

from lightning_memviz import MemoryVizCallback


class Similarity(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ x.mT  # grows with the square of the length


class Matcher(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.similarity = nn.Linear(4, 16), Similarity()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.similarity(self.encoder(batch["points"])).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


lengths = [500] * 6 + [1_000_000]  # the last needs 4 TB
loader = DataLoader([{"points": torch.randn(length, 4)} for length in lengths])
try:
    L.Trainer(callbacks=[MemoryVizCallback()], devices=1, max_epochs=1, **QUIET).fit(Matcher(), loader)
except RuntimeError as error:
    print(f"\nThe script still gets its own error: {error}")

"""Fine-tune distilgpt2 for a few steps. Needs `transformers`, and downloads the model from Hugging Face."""

import lightning as L
import torch
from tiny_gpt import QUIET
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_memviz import MemoryVizCallback

NAME, BATCH_SIZE, LENGTH, STEPS = "distilbert/distilgpt2", 2, 256, 5


class FineTuner(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def sums() -> DataLoader:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    lines = [f"{a} plus {b} is {a + b}.\n" for a in range(30) for b in range(30)]
    tokens = torch.tensor([token for line in tokenizer(lines)["input_ids"] for token in line])
    return DataLoader(list(tokens[: STEPS * BATCH_SIZE * LENGTH].view(-1, LENGTH)), batch_size=BATCH_SIZE)


if __name__ == "__main__":
    trainer = L.Trainer(callbacks=[MemoryVizCallback()], devices=1, max_epochs=1, log_every_n_steps=1, **QUIET)
    trainer.fit(FineTuner(), sums())

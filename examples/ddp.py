"""DDP on two ranks: two GPUs where there are any, else two CPU processes."""

import lightning as L
import torch
from tiny_gpt import QUIET, TinyGPT, text

from lightning_memviz import MemoryVizCallback

if __name__ == "__main__":
    callback = MemoryVizCallback()
    accelerator = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    trainer = L.Trainer(callbacks=[callback], strategy="ddp", accelerator=accelerator, devices=2, max_epochs=1, **QUIET)
    trainer.fit(TinyGPT(), text(batches=10))
    if trainer.is_global_zero:
        print(callback.profile.batches[["rank", "step", "peak_bytes", "peak_phase"]])

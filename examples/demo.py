"""Train a small transformer, and see where its memory goes: `make demo`."""

import lightning as L
from tiny_gpt import QUIET, TinyGPT, text

from lightning_memviz import MemoryVizCallback

trainer = L.Trainer(callbacks=[MemoryVizCallback()], devices=1, max_epochs=1, log_every_n_steps=2, **QUIET)
trainer.fit(TinyGPT(), text(batches=12))

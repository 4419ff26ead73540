"""FSDP2 on two ranks: two GPUs where there are any, else two CPU processes, which takes torch 2.7."""

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from tiny_gpt import QUIET, TinyGPT, text

from lightning_memviz import MemoryVizCallback

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # torch 2.5
    from torch.distributed._composable.fsdp import fully_shard


class ShardedGPT(TinyGPT):
    def configure_model(self) -> None:
        for unit in (*self.blocks, self):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


if __name__ == "__main__":
    callback = MemoryVizCallback(log_every_n_steps=1)
    trainer = L.Trainer(
        callbacks=[callback],
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        accelerator="cuda" if torch.cuda.device_count() >= 2 else "cpu",
        devices=2,
        max_epochs=1,
        **QUIET,
    )
    trainer.fit(ShardedGPT(), text(batches=10, batch_size=2))
    if trainer.is_global_zero:
        shards = callback.profile.layers.query("trace == 2 and layer == 'head' and category == 'parameters'")
        print(shards[["rank", "tensor", "max_bytes", "unsharded_bytes"]])

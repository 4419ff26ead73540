"""A Lightning script that keeps `vars()`, prints JSON, and waits for all threads at the end of an epoch."""

import json
import threading

import torch
from _parts import fit, mlp
from lightning import LightningModule


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        print(threading.active_count())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(accumulation=2):
    config = vars()
    fit(Module(), accumulate_grad_batches=accumulation)
    print(json.dumps(config))


main()

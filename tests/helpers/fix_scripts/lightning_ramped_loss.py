import lightning as L
import torch
from common import QUIET, deep, keep, pairs
from torch.utils.data import DataLoader


class Ramped(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = deep()

    def training_step(self, batch, batch_idx):
        guess = self.net(batch[0])
        return torch.nn.functional.mse_loss(guess, batch[1]) + 0.1 * batch_idx * guess.abs().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


module = Ramped()
keep(module, "first")
L.Trainer(max_epochs=1, **QUIET).fit(module, DataLoader(pairs(32, 2048), batch_size=8))
keep(module, "last")

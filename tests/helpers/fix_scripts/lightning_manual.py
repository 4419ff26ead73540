import lightning as L
import torch
from common import QUIET, keep, pairs, wide
from torch.utils.data import DataLoader


class Manual(L.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.automatic_optimization = False
        self.network = network

    def training_step(self, batch):
        optimizer = self.optimizers()
        loss = torch.nn.functional.smooth_l1_loss(self.network(batch[0]), batch[1])
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4, eps=1e-4, foreach=True)


module = Manual(wide())
keep(module, "first")
L.Trainer(max_epochs=1, **QUIET).fit(module, DataLoader(pairs(4, 8)))
keep(module, "last")

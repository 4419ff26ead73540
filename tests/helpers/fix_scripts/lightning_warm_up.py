import lightning as L
import torch
from common import QUIET, deep, keep, pairs
from torch.utils.data import DataLoader


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(pairs(32, 2048), 8)


class WarmedUp(L.LightningModule):
    def __init__(self, batches):
        super().__init__()
        self.net, self.batches = deep(), batches

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / self.batches))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


data = Data()
module = WarmedUp(len(data.train_dataloader()))
keep(module, "first")
L.Trainer(max_epochs=1, **QUIET).fit(module, data)
keep(module, "last")

import lightning as L
import torch
from common import QUIET, keep
from torch import nn
from torch.utils.data import DataLoader


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.GELU()) for _ in range(8))
        self.net = nn.Sequential(*blocks)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


module = Classifier()
keep(module, "first")
L.Trainer(max_epochs=1, **QUIET).fit(module, DataLoader(torch.randn(32, 8, 128, 128), batch_size=8))
keep(module, "last")

import sys

import lightning as L
import torch
from common import QUIET, deep, keep, pairs, wide
from torch.utils.data import DataLoader

IS_WIDE = sys.argv[1] == "wide"


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = wide() if IS_WIDE else deep()

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4, eps=1e-4)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


module = Regression()
keep(module, "first")
trainer = L.Trainer(max_epochs=1, devices=int(sys.argv[2]), gradient_clip_val=0.5, **QUIET)
trainer.fit(module, DataLoader(pairs(32, 2 if IS_WIDE else 2048), batch_size=int(sys.argv[3])))
keep(module, "last")

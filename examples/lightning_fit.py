"""Fits a small network with Lightning, on two devices: python SCRIPT OUT."""

import sys

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from meshwright.integrations.lightning import MeshwrightStrategy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1))

    def training_step(self, batch):
        x, y = batch
        return F.mse_loss(self.model(x), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
x = torch.randn(500, 16)
trainer = lightning.Trainer(
    strategy=MeshwrightStrategy(),  # the new line
    devices=2,
    max_epochs=2,
    default_root_dir=sys.argv[1],
)
trainer.fit(Regression(), DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=32))

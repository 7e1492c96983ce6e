"""Train a small classifier with Lightning. Kill it at any time, and run the same command again.

python examples/lightning_train.py runs/spirals --mirror s3://bucket/spirals
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ckptkit


def spirals(count: int) -> TensorDataset:
    radius, label = torch.rand(count), torch.randint(2, (count,))
    angle = 9 * radius + torch.pi * label
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label)


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        hidden = [nn.Linear(2, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width), nn.GELU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 2))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        points, labels = batch
        self.log("accuracy", (self.layers(points).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--mirror", help="a second place, from which a new machine resumes")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()

    lightning.seed_everything(0)
    train, validation = DataLoader(spirals(4096), 32, shuffle=True), DataLoader(spirals(512), 256)
    trainer = lightning.Trainer(
        max_epochs=options.epochs, devices=options.devices, logger=False, enable_checkpointing=False
    )
    keep = [ckptkit.Last(2), ckptkit.Best("accuracy", "max")]
    ckptkit.attach(trainer, options.directory, mirror=options.mirror, every=50, keep=keep)
    trainer.fit(Classifier(), train, validation)
    trainer.print(f"finished step {trainer.global_step}")


if __name__ == "__main__":
    main()

"""The CNN of mnist.py on Lightning, with torchmetrics, checkpoints and early stopping.

    python examples/lightning_classifier.py out
    shoal run --workers 3 -- python examples/lightning_classifier.py out

Both print the same hash. It needs the demo and lightning extras.
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from mnist import Net, bundled_digits, weights_hash
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from shoal.lightning import ShoalStrategy


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = Net()
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify digits with Lightning.")
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    L.seed_everything(0)
    training, held_out = (TensorDataset(*split) for split in bundled_digits())
    best = ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = L.Trainer(
        strategy=ShoalStrategy(virtual_devices=3),
        max_epochs=args.epochs,
        callbacks=[best, EarlyStopping("accuracy", mode="max", patience=2)],
        logger=CSVLogger(args.output),
        log_every_n_steps=10,
    )
    model = Classifier()
    trainer.fit(model, DataLoader(training, 32, shuffle=True), DataLoader(held_out, 100))
    if trainer.is_global_zero:
        print(f"accuracy {best.best_model_score:.3f}, weights {weights_hash(model)}")


if __name__ == "__main__":
    main()

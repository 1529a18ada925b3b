"""An image classifier on Lightning. $OPTIONS changes the Trainer's arguments, and adds extras."""

import os

import framework_rig as rig
import lightning as L
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

IS_PLAIN = rig.OPTIONS.pop("plain", False)
"""No dropout, and a fixed order."""
EXTRAS = rig.OPTIONS.pop("extras", False)
TRACKS = rig.OPTIONS.pop("tracks", False)
ANCHORS = rig.OPTIONS.pop("anchors", False)
START_FROM = rig.OPTIONS.pop("start_from", None)
DEVICES = rig.OPTIONS.pop("virtual_devices", 3)


class Images(L.LightningDataModule):
    def prepare_data(self):
        with (rig.FOLDER.parent / "prepared").open("a") as file:
            print(self.trainer.state.fn.value, os.getpid(), file=file)

    def setup(self, stage):
        assert (rig.FOLDER.parent / "prepared").exists()
        draw = torch.Generator().manual_seed(0)
        images = torch.randn(131, 1, 6, 6, generator=draw)
        labels = images.flatten(1)[:, :3].argmax(1)
        count = 96 if IS_PLAIN else 109
        self.train, self.held_out = (
            TensorDataset(images[s], labels[s]) for s in (slice(count), slice(109, None))
        )

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=not IS_PLAIN, num_workers=int(EXTRAS))

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=4)

    def test_dataloader(self):
        return [self.val_dataloader(), DataLoader(self.train, 50)]

    predict_dataloader = val_dataloader


class Average:
    def __init__(self, net):
        self.weights = [weight.detach().clone() for weight in net.parameters()]

    def update(self, net):
        for average, weight in zip(self.weights, net.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)


class Classifier(L.LightningModule):
    def __init__(self, pull=0.1):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()),
            *(nn.Dropout(0 if IS_PLAIN else 0.2), nn.Linear(64, 3)),
        )
        self.accuracy = tm.Accuracy("multiclass", num_classes=3)
        self.scores = tm.MetricCollection(
            [tm.Precision("multiclass", num_classes=3), tm.AUROC("multiclass", num_classes=3)]
        )
        self.correlation = tm.PearsonCorrCoef()
        self.losses, self.labels, self.seen, self.worst = [], [], 0, 0.0
        self.average = Average(self.net) if EXTRAS else None

    def on_train_start(self):
        if ANCHORS:
            self.anchor = Average(self.net)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if EXTRAS:
            self.average.update(self.net)
            self.hparams.pull *= 1.1

    def on_after_batch_transfer(self, batch, _):
        return batch[0] * 2, batch[1]

    def training_step(self, batch, batch_idx):
        rig.point("compute")
        loss = nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        loss = loss * (1 + EXTRAS * self.global_rank)
        if EXTRAS:
            loss = loss + self.hparams.pull * (self.net[0].weight * self.average.weights[0]).mean()
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.losses.append(loss)
        return {"loss": loss, "logits": logits}

    def on_train_epoch_end(self):
        self.log("losses", float(len(self.losses)), rank_zero_only=True)
        self.log("mean_loss", torch.stack(self.losses).mean())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.scores.update(logits.float(), batch[1])
        self.correlation.update(logits[:, 0].float(), batch[1].float())
        self.log("val_loss", loss)
        self.log_dict(self.scores)
        self.log("correlation", self.correlation)
        self.labels.append(batch[1])
        self.seen += len(logits)

    def on_validation_epoch_end(self):
        self.log("seen", float(self.seen))
        self.log("labels", float(torch.cat(self.labels) @ torch.arange(self.seen)))
        self.labels, self.seen = [], 0

    def test_step(self, batch, batch_idx, dataloader_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("test_loss", loss)
        if EXTRAS:
            self.worst = max(self.worst, loss.item())

    def predict_step(self, batch):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        steps = self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.05)
        schedules = [
            {"scheduler": decay, "interval": "step"},
            {"scheduler": plateau, "monitor": "train_loss"},
        ]
        return [optimizer], schedules[: 1 if IS_PLAIN else 2]


class Rigged(L.Callback):
    def on_before_zero_grad(self, trainer, module, optimizer):
        rig.begin_step(trainer.global_step)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        rig.end_step()


class Watcher(L.Callback):
    """Reads the batches and the outputs, and lets them steer the training."""

    def __init__(self):
        self.total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total += float(batch[0].sum() + outputs["logits"].sum()) * batch_idx
        trainer.optimizers[0].param_groups[0]["weight_decay"] = self.total % 0.1


class Interrupted(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        rig.point("writing")
        super().save_checkpoint(*arguments, **options)


rig.join()
L.seed_everything(1)
best = ModelCheckpoint(monitor="val_loss", save_last=True)
callbacks = [Rigged(), best, ModelCheckpoint(None, "{step}", every_n_train_steps=3, save_top_k=-1)]
options = {
    **{
        "max_epochs": 9,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "log_every_n_steps": 1,
        "use_distributed_sampler": not IS_PLAIN,
    },
    "logger": [CSVLogger(rig.FOLDER), TensorBoardLogger(rig.FOLDER, "board")],
    "callbacks": callbacks if IS_PLAIN else [*callbacks, EarlyStopping("val_loss", 10, 3)],
    "plugins": [Interrupted()],
}
if EXTRAS:
    options["callbacks"] += [Watcher(), WeightAveraging()]
    options["plugins"] += [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**18))]
if TRACKS:
    options["logger"] = [WandbLogger(save_dir=rig.FOLDER), MLFlowLogger()]
if not rig.IS_STOCK:
    from shoal.lightning import ShoalStrategy

    options["strategy"] = ShoalStrategy(DEVICES)
trainer, model, data = L.Trainer(**options | rig.OPTIONS), Classifier(), Images()
before = trainer.validate(model, data) if EXTRAS else None
trainer.fit(model, data, ckpt_path=START_FROM)
rig.point("trained")
last = {name: value.item() for name, value in trainer.callback_metrics.items()}
weights = rig.rig.digest(rig.weights_of(model))
rig.finish(
    model,
    before=before,
    last=last,
    weights=weights,
    position=[trainer.global_step, trainer.current_epoch],
    best=os.path.relpath(best.best_model_path, rig.FOLDER),
    test=trainer.test(datamodule=data, ckpt_path="best"),
    worst=model.worst,
    predictions=torch.cat(trainer.predict(model, datamodule=data)).tolist(),
)

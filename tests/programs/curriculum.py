"""Hooks that change the training data between epochs. curriculum.py lightning|trainer"""

import random
import sys

import framework_rig as rig
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

SETTINGS = {"evaluations": 0}


class Scaling:
    factor = 1


class Lessons(Dataset):
    def __init__(self):
        self.epoch, self.level, self.transforms = None, 0, [Scaling()]
        self.order, self.settings = list(range(16)), SETTINGS

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.shuffle(self.order)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        facts = index, self.epoch, self.level, self.transforms[0].factor
        facts += self.order[index], self.settings["evaluations"]
        return {"x": torch.tensor(facts, dtype=torch.float32)}


def begin_epoch():
    data.level += 2


def end_epoch():
    data.transforms[0].factor = data.level
    if rig.OPTIONS.get("replaces"):
        data.transforms = [Scaling()]


def end_evaluation():
    SETTINGS["evaluations"] += 1


def loss_of(layer, x):
    rig.point("compute")
    _, epoch, level, factor, _, evaluations = x[0].tolist()
    assert (level, factor, evaluations) == (2 * epoch + 2, 2 * epoch or 1, epoch), x
    return layer(x).sin().mean()


def with_lightning():
    import lightning as L

    from shoal.lightning import ShoalStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.order = nn.Linear(6, 1), []

        def on_train_epoch_start(self):
            begin_epoch()

        def on_train_epoch_end(self):
            end_epoch()

        def validation_step(self, batch):
            pass

        def on_validation_epoch_end(self):
            end_evaluation()

        def on_before_zero_grad(self, optimizer):
            rig.begin_step(self.global_step)

        def training_step(self, batch):
            self.order += batch["x"][:, 0].tolist()
            return loss_of(self.layer, batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Module()
    trainer = L.Trainer(strategy=ShoalStrategy(2), max_epochs=3, logger=False, **QUIET)
    trainer.fit(model, DataLoader(data, 2, num_workers=1), DataLoader([0]))
    rig.finish(model, order=model.order)


def with_trainer():
    import shoal.transformers

    shoal.transformers.install(virtual_devices=2)
    import transformers as hf

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": loss_of(super().forward, x) if self.training else x.sum()}

    class Curriculum(hf.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            begin_epoch()

        def on_epoch_end(self, *_, **__):
            end_epoch()

        def on_evaluate(self, *_, **__):
            end_evaluation()

        def on_step_begin(self, args, state, *_, **__):
            rig.begin_step(state.global_step)

    options = {"per_device_train_batch_size": 2, "dataloader_num_workers": 1, "save_strategy": "no"}
    model, arguments = (
        Model(6, 1),
        hf.TrainingArguments(rig.FOLDER, eval_strategy="epoch", **options),
    )
    hf.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=[{"x": torch.zeros(6)}],
        callbacks=[Curriculum()],
    ).train()
    rig.finish(model)


QUIET = {"enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
rig.join()
torch.manual_seed(0)
data = Lessons()
{"lightning": with_lightning, "trainer": with_trainer}[sys.argv[1]]()

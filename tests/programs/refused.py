"""python refused.py FRAMEWORK: tries what its adapter must refuse, by the words to expect."""

import contextlib
import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import shoal

DATA = torch.randn(16, 2)


def trainer_scripts():
    import datasets
    import transformers as hf
    from datasets.distributed import split_dataset_by_node

    from shoal.transformers import install

    class Model(nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).mean()}

    def train(members=None, data=None, trial=None, **options):
        install(2)
        arguments = hf.TrainingArguments("out", max_steps=1, **options)
        kind = type("Custom", (hf.Trainer,), members or {})
        data = data or [{"inputs": row} for row in DATA]
        kind(Model(2, 1), arguments, train_dataset=data).train(trial=trial)

    def split_dataloader(self):
        return DataLoader(DATA[self.args.process_index :: self.args.world_size])

    stream = datasets.Dataset.from_dict({"inputs": DATA}).to_iterable_dataset()
    flags = [
        "auto_find_batch_size",
        "enable_jit_checkpoint",
        "save_on_each_node",
        "ignore_data_skip",
    ]
    return {name: lambda name=name: train(**{name: True}) for name in flags} | {
        "deepspeed": lambda: train(deepspeed={"zero_optimization": {"stage": 2}}),
        "fsdp": lambda: train(fsdp=True),
        "adalomo": lambda: train(optim="adalomo"),
        "split_batches": lambda: train(accelerator_config={"split_batches": True}),
        "batch_rebalance": lambda: train(train_sampling_strategy="batch_rebalance"),
        "hyperparameter_search": lambda: train(trial={}),
        "Custom._inner_training_loop": lambda: train({"_inner_training_loop": lambda self: None}),
        "Custom makes or keeps batches": lambda: train({"_buffered_inputs": None}),
        "could not compute them again": lambda: train({"get_batch_samples": None}),
        "split_dataloader reads the rank": lambda: train(
            {"get_train_dataloader": split_dataloader}
        ),
        "split by node": lambda: train(data=split_dataset_by_node(stream, 0, 2)),
    }


def lightning_scripts():
    import lightning as L
    from lightning.pytorch import callbacks

    from shoal.lightning import ShoalStrategy

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.net(batch).mean()

        def train_dataloader(self):
            return DataLoader(DATA)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(members=None, **options):
        trainer = L.Trainer(strategy=ShoalStrategy(2), max_steps=1, logger=False, **options)
        trainer.fit(type("Custom", (Task,), members or {})())

    def split_dataloader(self):
        return DataLoader(DATA[self.global_rank :: self.trainer.world_size])

    def gather(self, batch):
        return self.all_gather(self.net(batch)).mean()

    def training_step(self, dataloader_iter):
        pass

    def change(self, batch, _):
        batch.mul_(2)

    def sampled(_):
        return DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0))

    schedule = callbacks.GradientAccumulationScheduler({1: 2})
    return {
        "manual optimization": lambda: fit({"automatic_optimization": False}),
        "LBFGS": lambda: fit({"configure_optimizers": lambda s: torch.optim.LBFGS(s.parameters())}),
        "dataloader_iter": lambda: fit({"training_step": training_step}),
        "several training loaders": lambda: fit(
            {"train_dataloader": lambda _: [DataLoader(DATA)] * 2}
        ),
        "give a DataLoader": lambda: fit({"train_dataloader": lambda _: iter(DATA)}),
        "DistributedSampler": lambda: fit({"train_dataloader": sampled}),
        "split_dataloader reads the rank": lambda: fit({"train_dataloader": split_dataloader}),
        "sync_batchnorm": lambda: fit(sync_batchnorm=True),
        "reload_dataloaders_every_n_epochs": lambda: fit(reload_dataloaders_every_n_epochs=1),
        "val_check_interval": lambda: fit(val_check_interval="00:00:01:00"),
        "GradientAccumulationScheduler": lambda: fit(callbacks=schedule),
        "StochasticWeightAveraging": lambda: fit(
            callbacks=callbacks.StochasticWeightAveraging(0.1)
        ),
        "all_gather in training_step": lambda: fit({"training_step": gather}),
        "on_train_batch_start has changed": lambda: fit({"on_train_batch_start": change}),
        "`deterministic`": lambda: fit(deterministic=False),
        "before shoal.lightning": lambda: import_module("pytorch_lightning").Trainer(
            strategy=ShoalStrategy(2)
        ),
        "`benchmark`": lambda: fit(benchmark=True),
    }


def try_in_a_child(script):
    """A refusal inside a loop ends its replica."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        with contextlib.suppress(BaseException):
            try:
                script()
            except shoal.ShoalError as error:
                os.write(writer, str(error).encode())
            except Exception as error:
                os.write(writer, type(error).__name__.encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        return pipe.read()


del (
    os.environ["SHOAL_REPLICA"],
    os.environ["SHOAL_HOOKS"],
)  # Each child is a job of its own, with no launcher.
told = {}
for word, script in globals()[f"{sys.argv[1]}_scripts"]().items():
    told[word] = try_in_a_child(script)
Path(os.environ["SCRATCH"], "refusals").write_text(json.dumps(told))

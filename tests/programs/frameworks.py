"""python frameworks.py FUNCTION: a script of each kind, unaware of Shoal.

It trains until a file named `stop` appears, and prints its rank and size once it has taken a step.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def should_stop(step):
    if step == 0:
        print(f"stepped as {dist.get_rank()}/{dist.get_world_size()}")
    dist.all_reduce(stop := torch.tensor(int(Path("stop").exists())))
    return bool(stop)


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    optimizer = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), 0.01)
    for step in itertools.count():
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if should_stop(step):
            break
    dist.destroy_process_group()


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    for step in itertools.count():
        accelerator.backward(model(torch.randn(8, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if should_stop(step):
            break
    accelerator.end_training()
    return model


def lightning(model, is_ddp=True):
    import lightning as L

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = should_stop(self.global_step - 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    group = {"strategy": "ddp", "devices": devices, "num_nodes": nodes} if is_ddp else {}
    trainer = L.Trainer(max_epochs=-1, **group, **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(640, 4), batch_size=8))
    return trainer


def default_lightning(model):
    return lightning(model, is_ddp=False)


def trainer(model):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs):
            return {"loss": self.model(inputs).square().mean()}

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = should_stop(state.global_step - 1)

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("out", use_cpu=True, max_steps=10**9, **quiet)
    data = [{"inputs": torch.randn(4)} for _ in range(640)]
    trainer = Trainer(Task(), arguments, train_dataset=data, callbacks=[Stop()])
    trainer.train()
    return trainer


# Freeing a DDP wrapper after its group can deadlock with gloo's thread, so it is never freed.
kept = globals()[sys.argv[1]](torch.nn.Linear(4, 4))
os._exit(0)

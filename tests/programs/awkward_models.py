"""Trains models that FSDP2 by itself would change or refuse, one after the other. With several
shards, it then tries what the adapters must refuse, by the words to expect. An argument
names a flawed loss to train with instead."""

import sys

import framework_rig as rig
import lightning as L
import torch
import torch.distributed as dist
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import shoal.transformers
from shoal.lightning import ShoalStrategy

WIDTH = 6
DATA = torch.randn(10, 5, WIDTH, generator=torch.Generator().manual_seed(0))


BLOCKS, WHOLE_AT_ONCE = [], []


def count_whole_blocks():
    WHOLE_AT_ONCE.append(sum(type(block.value.weight) is nn.Parameter for block in BLOCKS))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        BLOCKS.append(self)
        self.gate, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, memory):
        gate = self.gate(memory + hidden)
        if gate.requires_grad:
            gate.register_hook(lambda _: count_whole_blocks())
        return self.value(hidden * memory) * gate.sigmoid()


class Task(L.LightningModule):
    """Its blocks share an input, and use each input twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Gated() for _ in range(3))

    def forward(self, batch):
        hidden = memory = self.stem(batch)
        for block in self.blocks:
            hidden = hidden + self.call(block, hidden, memory)
        return hidden

    def call(self, block, *inputs):
        return block(*inputs)

    def loss(self, batch):
        return (self(batch) @ self.stem.weight - batch).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Recomputed(Task):
    def call(self, block, *inputs):
        return checkpoint(block, *inputs, use_reentrant=block is self.blocks[1])


class Repeated(Task):
    def call(self, block, hidden, memory):
        return block(block(hidden, memory), memory)

    def loss(self, batch):
        return super().loss(batch) + super().loss(batch.flip(0) * 2)


class Tied(Task):
    def __init__(self):
        super().__init__()
        self.blocks[0].gate.weight = self.stem.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.blocks[1].gate.weight.register_hook(lambda gradient: gradient * 3)
        self.blocks[2].gate.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).t())

    def loss(self, batch):
        return super().loss(batch) * self.scale.exp()


class Layers(Task):
    """Layers with ways of their own, a teacher on its fast kernel, and writes to views."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 7, batch_first=True)
        self.teacher = nn.TransformerEncoder(layer, 2).requires_grad_(False).eval()
        self.memories = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, 1))
        relus = (part for _ in range(2) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU(True)))
        self.head = nn.Sequential(*relus, normed)

    def loss(self, batch):
        hidden = self.teacher(batch, src_key_padding_mask=torch.arange(5).expand(len(batch), 5) > 3)
        for memory in self.memories:
            hidden = memory(hidden)[0]
        return self.head(hidden).square().mean()

    def on_validation_end(self):
        with torch.no_grad():
            self.stem.bias += self.head(DATA).mean().item()


class Probe(Task):
    """No block has a gradient, and the loss would add up over any process group."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.head = nn.Linear(WIDTH, 1)

    def loss(self, batch):
        loss = self.head(self(batch)).square().mean()
        return loss / dist.get_world_size() if dist.is_initialized() else loss


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = (
            nn.Sequential(*map(nn.Linear, (6, 64), (64, 3))),
            nn.Parameter(torch.ones(())),
        )

    def forward(self, inputs):
        return {"loss": self.net(inputs.to(self.scale.dtype)).square().mean() * self.scale}


def fit(model, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        strategy=ShoalStrategy(3), max_epochs=2, gradient_clip_val=0.1, **quiet | options
    )
    trainer.fit(model, DataLoader(DATA, 2), DataLoader(DATA, 4))
    trainer.validate(model, DataLoader(DATA, 4), verbose=False)
    return rig.rig.digest(rig.weights_of(model)), trainer.callback_metrics["loss"].item()


def train(model, kind=hf.Trainer, optimizer=None, **options):
    arguments = hf.TrainingArguments(str(rig.FOLDER), 2, max_steps=3, save_strategy="no", **options)
    data = [{"inputs": row} for row in DATA]
    loss = kind(model, arguments, None, data, optimizers=(optimizer, None)).train().training_loss
    return rig.rig.digest(rig.weights_of(model)), loss


def with_its_own_optimizer():
    model = Scored()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(DATA)["loss"].backward()
    optimizer.step()
    return train(model, optimizer=optimizer)


def refusals():
    class Halving(hf.Trainer):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            model.scale.grad /= 2
            return loss

    class Peeking(Task):
        def loss(self, batch):
            return (batch @ self.blocks[0].gate.weight).sum()

    class Factored(Task):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    def merge():
        train(model := get_peft_model(Scored(), LoraConfig(target_modules=["0"])))
        model.merge_and_unload()

    dropping = Scored()
    dropping.config = hf.PreTrainedConfig(layerdrop=0.1)
    fit(used := Task())
    return {
        "torch.save": lambda: torch.save(used.state_dict(), rig.FOLDER.with_name("part.pt")),
        "model.0 is sharded already": lambda: train(nn.Sequential(used)),
        "bf16_full_eval": lambda: train(Scored(), bf16_full_eval=True, use_cpu=True),
        "torch_compile": lambda: train(Scored(), torch_compile=True),
        "layerdrop": lambda: train(dropping),
        "Halving.training_step uses `grad`": lambda: train(Scored(), Halving),
        "WeightAveraging": lambda: fit(Task(), callbacks=L.pytorch.callbacks.WeightAveraging()),
        "Task is compiled": lambda: fit(torch.compile(Task())),
        "a block's weight is used outside": lambda: fit(Peeking()),
        "Adafactor": lambda: fit(Factored()),
        "cannot merge its adapter": merge,
    }


FLAWED_LOSSES = {
    "sharded": lambda task, batch: Task.loss(task, batch) + task.blocks[0].gate.weight.sum(),
    "gathered": lambda task, _: task.blocks[0].gate.weight.full_tensor().sum(),
    "skipped": lambda *_: None,
}


def try_out(script):
    try:
        script()
    except shoal.ShoalError as error:
        return str(error)
    return ""


rig.join()
if sys.argv[1:]:  # A refusal inside a step ends the job.
    fit(type("Flawed", (Task,), {"loss": FLAWED_LOSSES[sys.argv[1]]})(), limit_val_batches=0)
shoal.transformers.install(3)
scripts = {kind.__name__: lambda kind=kind: fit(kind()) for kind in (Task, *Task.__subclasses__())}
scripts |= {
    "mixed precision": lambda: fit(Task(), precision="bf16-mixed"),
    "bfloat16 weights": lambda: fit(Task(), precision="bf16-true"),
    "a scalar": lambda: train(Scored()),
    "bfloat16 and Trainer": lambda: train(
        Scored().bfloat16(), learning_rate=0.01, weight_decay=0.1
    ),
    "its own optimizer": with_its_own_optimizer,
}
results, most_whole = {}, {}
for name, script in scripts.items():
    L.seed_everything(0)
    BLOCKS, WHOLE_AT_ONCE = [], [0]
    results[name] = script()
    most_whole[name] = max(WHOLE_AT_ONCE)
rig.rig.record(event="results", results=results, most_whole=most_whole)
if rig.rig.run._manager.shards.size > 1:
    for words, script in refusals().items():
        rig.rig.record(event="refusal", words=words, told=try_out(script))

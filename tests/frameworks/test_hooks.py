"""What users' hooks and overrides do, beside what they do under the stock framework."""

import json
import re

import pytest

from shoal.common.job.status import State
from tests.acts import kill, scale, suspend
from tests.frameworks.conftest import resume
from tests.harness import python


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_curriculum_reaches_newcomers_checkpoints_and_loader_processes(lab, finish, framework):
    """The program checks each batch against its epoch."""
    command = python("curriculum.py", framework)
    trial, calm = lab.start(command, [scale(5, 2), kill(7, 0), suspend(9)]), finish(command)
    resume(trial)
    assert trial.result() == calm["hash"]
    assert len(trial.trace("act", do="signal")) == 1
    if framework == "lightning":  # Its loader has no shuffle=True, and DDP would shuffle it.
        first = calm["facts"]["order"][:16]
        assert first != sorted(first) == list(range(16))


def test_a_change_to_the_data_that_cannot_be_carried_is_named(lab):
    trial = lab.start(python("curriculum.py", "lightning"), env={"OPTIONS": '{"replaces": true}'})
    message = trial.wait(State.FAILED).message
    assert "on_train_epoch_end changes dataset.transforms, which is not plain data" in message


def printed_by(lab, script, **options):
    trial = lab.start(lab.script(script, f"script{len(script)}.py"), **options)
    trial.wait()
    return [json.loads(found) for found in re.findall(r"FOUND (.*)", trial.log())]


BOOKKEEPING = """
import json, lightning as L, torch, torchmetrics
from torch.utils.data import DataLoader

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.window = torch.nn.Linear(1, 1), torchmetrics.SumMetric()
        self.register_buffer("seen", torch.zeros(()))
        self.count, self.stats = 0, {{"count": 0, "most": 0.0}}

    def on_test_epoch_start(self):
        self.large = torch.zeros(())

    def training_step(self, batch, index):
        if index == 1:
            self.window.reset()
        self.window.update(batch.sum())
        return self.layer(batch).mean()

    def validation_step(self, batch):
        self.seen += len(batch)

    def test_step(self, batch):
        self.large += (batch > 2).sum()
        if self.count < 16:
            self.count = self.count + len(batch)
        else:
            self.stats["count"] += len(batch)
            self.stats["most"] = max(self.stats["most"], batch.max().item())

    def predict_step(self, batch):
        return batch.flatten().tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

class Writer(L.pytorch.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        facts = module.window.compute().item(), module.seen.item(), module.count, module.stats
        print("FOUND", json.dumps([*facts, large, predictions]))

{set_up}
options |= {{"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}}
options |= {{"use_distributed_sampler": False, "num_sanity_val_steps": 0}}
trainer, module = L.Trainer(max_epochs=1, callbacks=Writer("epoch"), **options), Module()
data = torch.arange(16.0)[:, None]
trainer.fit(module, DataLoader(data, batch_size), DataLoader(data, 4))
trainer.test(module, DataLoader(data, 4))
large = module.large.item()
for call in (trainer.test, trainer.predict):
    call(module, DataLoader(data, 4))
"""


def test_what_steps_keep_count_of_is_what_stock_lightning_finds(lab):
    ours = "import shoal.lightning as s; options, batch_size = dict(strategy=s.ShoalStrategy(2)), 2"
    found = printed_by(lab, BOOKKEEPING.format(set_up=ours), workers=2)
    assert found == printed_by(lab, BOOKKEEPING.format(set_up="options, batch_size = {}, 4"))
    assert found[0][:5] == [114, 16, 16, {"count": 16, "most": 15}, 13]


RUNNING_MEAN = """
import json, lightning as L, shoal.lightning, torch
from torch.utils.data import DataLoader

class Mean:
    def __init__(self):
        self.count, self.value = 0, 0.0

    def update(self, value):
        self.count += 1
        self.value += (value - self.value) / self.count

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.means = torch.nn.Linear(1, 1), [Mean(), Mean()]

    def training_step(self, batch):
        self.means[0].update(batch.item())
        return self.layer(batch).mean()

    def validation_step(self, batch):
        self.means[1].update(batch.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

for accumulation in (1, 3):
    module, data = Module(), DataLoader(torch.arange(1.0, 7.0)[:, None])
    L.Trainer(
        strategy=shoal.lightning.ShoalStrategy(1), accumulate_grad_batches=accumulation,
        max_epochs=1, num_sanity_val_steps=0, use_distributed_sampler=False, logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    ).fit(module, data, data)
    print("FOUND", json.dumps([mean.value for mean in module.means]))
"""


def test_a_running_mean_is_right_or_named_under_lightning(lab):
    trial = lab.start(lab.script(RUNNING_MEAN))
    assert "Mean.value is computed from the count" in trial.wait(State.FAILED).message
    assert re.findall("FOUND (.*)", trial.log()) == ["[3.5, 3.5]"]


SMOOTHED_LOSS = """
import shoal.transformers, torch, transformers as hf
shoal.transformers.install(virtual_devices=2)

class Trainer(hf.Trainer):
    smooth = 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(inputs["input"]).square().mean()
        self.smooth = 0.9 * self.smooth + loss.item()
        return (loss, dict()) if return_outputs else loss

arguments = hf.TrainingArguments("out", max_steps=1, save_strategy="no", label_names=["input"])
arguments.gradient_accumulation_steps = {accumulation}
data = [dict(input=torch.ones(1))] * 64
trainer = Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=data, eval_dataset=data)
trainer.train()
print("FOUND the end of training")
trainer.evaluate()
"""


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_moving_average_is_named_under_trainer(lab, accumulation):
    trial = lab.start(lab.script(SMOOTHED_LOSS.format(accumulation=accumulation)))
    assert "Trainer.smooth is computed from the smooth" in trial.wait(State.FAILED).message
    assert ("FOUND the end" in trial.log()) == (accumulation == 1)


OWN_LOSS = """
{set_up}
import json, torch, transformers as hf

class Trainer(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert num_items_in_batch is not None
        return model(inputs["input_ids"]).logits.square().mean()

torch.manual_seed(0)
sizes = dict(vocab_size=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
config = hf.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
arguments = hf.TrainingArguments("out", max_steps=1, logging_steps=1, save_strategy="no")
data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 64
trainer = Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=data)
trainer.train()
print("FOUND", json.dumps([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]))
"""


def test_a_mean_that_ignores_the_token_count_is_averaged_over_the_devices(lab):
    """All samples are alike, so DDP gives the same figures on any number of devices."""
    ours = "import shoal.transformers; shoal.transformers.install(virtual_devices=3)"
    (found,), (stock,) = (printed_by(lab, OWN_LOSS.format(set_up=line)) for line in (ours, ""))
    assert found == pytest.approx(stock, rel=1e-4)

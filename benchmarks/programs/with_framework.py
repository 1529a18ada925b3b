"""A script for Trainer or Lightning, under its own DDP or on Shoal's adapter."""

import argparse
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks import gates, steplog
from benchmarks.plan import NEVER, Plan
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.programs import models
from benchmarks.programs.replica import LEARNING_RATE, STEPS_PER_EPOCH, RepeatedSamples
from benchmarks.programs.with_ddp import join_group

DEVICES = 2
IS_ON_SHOAL = "SHOAL_WORKER" in os.environ


def with_trainer(plan: Plan, folder: Path, finish_step: Callable[[int], None]) -> None:
    if IS_ON_SHOAL:
        import shoal.transformers

        shoal.transformers.install(DEVICES)
    import datasets
    import transformers as hf

    class Timer(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            finish_step(state.global_step - 1)

    options = {
        "per_device_train_batch_size": plan.batch_size,
        "gradient_accumulation_steps": plan.micro_batches // DEVICES,
        **{"learning_rate": LEARNING_RATE, "max_steps": NEVER, "save_strategy": "no"},
        **{"use_cpu": True, "bf16": False, "activation_checkpointing": False},
        "ddp_find_unused_parameters": False,
    }
    shape = STEPS_PER_EPOCH * plan.global_batch_size, models.TOKENS_PER_SAMPLE
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(1000, 30_000, shape)})
    if plan.model == "distilgpt2":
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        lora = LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True)
        args = SFTConfig(str(folder), **options)
        trainer = SFTTrainer("distilbert/distilgpt2", args, train_dataset=data, peft_config=lora)
    else:
        args = hf.TrainingArguments(str(folder), **options)
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2"
        )
        data = data.add_column("label", torch.randint(2, (len(data),)).tolist())
        trainer = hf.Trainer(model, args, train_dataset=data)
    trainer.add_callback(Timer())
    torch.set_num_threads(1)
    trainer.train()


def with_lightning(plan: Plan, folder: Path, finish_step: Callable[[int], None]) -> None:
    import lightning as L
    from torchmetrics import Accuracy

    task = models.build(plan.model)

    class Classifier(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.accuracy = task.model, Accuracy("multiclass", num_classes=models.CLASSES)

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = torch.nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
            self.accuracy(logits, batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy})
            return loss

        def on_before_zero_grad(self, optimizer: Any) -> None:
            if self.global_step:
                finish_step(self.global_step - 1)

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), LEARNING_RATE)

    strategy: Any = "ddp"
    if IS_ON_SHOAL:
        from shoal.lightning import ShoalStrategy

        strategy = ShoalStrategy()
    trainer = L.Trainer(
        strategy=strategy,
        devices=DEVICES,
        accumulate_grad_batches=plan.micro_batches // DEVICES,
        max_steps=NEVER,
        logger=L.pytorch.loggers.CSVLogger(folder),
        enable_checkpointing=False,
    )
    data = RepeatedSamples(task, 10 * STEPS_PER_EPOCH * plan.global_batch_size)
    torch.set_num_threads(1)
    trainer.fit(Classifier(), DataLoader(data, plan.batch_size, shuffle=True))


def main(folder: Path, worker: int | None) -> None:
    plan = Plan.load(folder)
    if worker is None:
        worker = int(os.environ["SHOAL_WORKER"].rpartition("-")[2])
    else:
        os.environ.update(LOCAL_RANK=str(worker), LOCAL_WORLD_SIZE=str(DEVICES))
        join_group(worker, DEVICES, timedelta(seconds=TIMEOUT_SECONDS), None)
    log = steplog.Writer(folder, worker)

    def finish_step(number: int) -> None:
        assert plan.turns is not None
        log.write(number, DEVICES)
        gates.wait_if_due(folder, plan.turns, steps_done=number + 1)

    torch.manual_seed(0)
    (with_lightning if plan.model == "cnn" else with_trainer)(plan, folder, finish_step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("worker", type=int, nargs="?")
    main(**vars(parser.parse_args()))

"""TRL's SFTTrainer with LoRA, on a text file. It knows nothing of Shoal. Needs `trl` and `peft`.

    python -m shoal.transformers --virtual-devices 3 examples/trainer_sft.py book.txt out
    shoal run --workers 3 -- python -m shoal.transformers --virtual-devices 3 \\
        examples/trainer_sft.py book.txt out

Both write the same out/adapter_model.safetensors.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description="Train low-rank adapters on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    lines = filter(str.strip, args.text.read_text(encoding="utf-8-sig").splitlines())
    config = SFTConfig(
        args.output,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=args.steps,
        max_length=128,
        learning_rate=1e-3,
        warmup_steps=0.1,
        logging_steps=5,
        save_steps=10,
        bf16=torch.cuda.is_available(),
    )
    trainer = SFTTrainer(
        args.model,
        config,
        train_dataset=Dataset.from_dict({"text": list(lines)}),
        peft_config=LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

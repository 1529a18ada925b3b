"""LoRA on distilgpt2, with the script's own DataLoader. Needs `transformers` and `peft`.

    shoal run --workers 2 --output-dir out -- python examples/lora.py book.txt

Every replica loads the frozen model for itself. So a newcomer is sent only the adapters and their
optimizer's state, and the output holds the frozen weights once, however many checkpoints it has.
"""

import argparse
from pathlib import Path

import torch
from mnist import weights_hash
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import shoal

IGNORED = -100


def main() -> None:
    parser = argparse.ArgumentParser(description="Train low-rank adapters on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    run = shoal.join(seed=0, checkpoint_every=10)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = filter(str.strip, args.text.read_text(encoding="utf-8-sig").splitlines())
    samples = [tokenizer(line, truncation=True, max_length=128) for line in lines]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(samples, batch_size=2, shuffle=True, collate_fn=collate)

    base = AutoModelForCausalLM.from_pretrained(args.model)
    config = LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(base, config).to(run.device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    run.track(model=model, optimizer=optimizer)

    for step in run.steps(loader, micro_batches=6, max_steps=args.steps):
        for batch in step:
            predicted_tokens = (batch["labels"][:, 1:] != IGNORED).sum()
            step.backward(model(**batch).loss, weight=predicted_tokens)
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log(loss=step.loss)

    if run.is_leader:
        model.save_pretrained(run.output_dir / "adapter")
        print(f"weights {weights_hash(model)}")


if __name__ == "__main__":
    main()

"""Fine-tunes distilgpt2 on a text file, one line per sample. Needs `transformers`.

    shoal run --workers 2 --output-dir out -- python examples/gpt2.py book.txt

Lines differ in length, so each micro-batch is weighted by its tokens. The step's gradient is then
that of the mean loss per token, however the lines fall.
"""

import argparse
from pathlib import Path

import torch
from mnist import weights_hash
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import shoal

IGNORED = -100


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    run = shoal.join(seed=0)
    text = args.text.read_text(encoding="utf-8-sig")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    held_out, train = lines[::20], [line for number, line in enumerate(lines) if number % 20]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model).to(run.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)

    def collate(samples: list[str]) -> dict[str, torch.Tensor]:
        ended = [sample + tokenizer.eos_token for sample in samples]
        batch = tokenizer(ended, padding=True, truncation=True, max_length=128, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return {**batch, "labels": labels}

    def held_out_loss() -> float:
        return run.evaluate(
            held_out, lambda batch: {"loss": model(**batch).loss}, batch_size=4, collate_fn=collate
        )["loss"]

    before = held_out_loss()
    for step in run.steps(
        train, batch_size=2, global_batch_size=12, max_steps=args.steps, collate_fn=collate
    ):
        for batch in step:
            predicted_tokens = (batch["labels"][:, 1:] != IGNORED).sum()
            step.backward(model(**batch).loss, weight=predicted_tokens)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        run.log(loss=step.loss)
    after = held_out_loss()

    if run.is_leader:
        model.save_pretrained(run.output_dir / "model")
        tokenizer.save_pretrained(run.output_dir / "model")
        print(f"held-out loss {before:.4f} -> {after:.4f}")
        print(f"weights {weights_hash(model)}")


if __name__ == "__main__":
    main()

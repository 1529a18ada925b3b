"""Trains a language model over the bytes of a text file, on replicas that shard it.

    shoal run --workers 2 --procs 2 --shards 2 -- python examples/sharded_language_model.py book.txt

No process ever builds the whole model. Any number of workers and of shards prints the same hash.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shoal

BYTES, CONTEXT = 256, 64


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BYTES, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, BYTES, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        hidden = self.tokens(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden)).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a sharded language model on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    run = shoal.join(seed=0)
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).long()
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)

    with torch.device("meta"):
        model = LanguageModel(args.width, args.layers)
    precision = MixedPrecisionPolicy(None if run.device.type == "cpu" else torch.bfloat16)
    for part in (*model.blocks, model):
        run.shard(part, mp_policy=precision)  # This also gives it memory, and default values.
    for embedding in (model.tokens, model.positions):
        nn.init.normal_(embedding.weight, std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    run.track(model=model, optimizer=optimizer)

    for step in run.steps(samples, batch_size=4, global_batch_size=32, max_steps=args.steps):
        for batch in step:
            step.backward(model(batch))
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log(loss=step.loss)
        if run.is_leader and step.index % 10 == 0:
            print(f"step {step.index}: loss {step.loss:.3f}")

    if weights := run.full_state_dict(model):  # Every process calls it, and the leader gets them.
        values = b"".join(tensor.numpy().tobytes() for tensor in weights.values())
        print(f"weights {hashlib.sha256(values).hexdigest()[:16]}")


if __name__ == "__main__":
    main()

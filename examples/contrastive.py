"""SimCLR on handwritten digits: each image is told apart from all others in the global batch.

    shoal run --workers 3 -- python examples/contrastive.py

The gradient is that of the loss over all 256 images, and only 32 are in memory at a time.
"""

import argparse

import torch
from mnist import Net, Shifted, bundled_digits, weights_hash
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

import shoal

TEMPERATURE = 0.2


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    views = F.normalize(torch.cat([first, second]), dim=1)
    similarities = (views @ views.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(views), device=views.device).roll(len(first))
    return F.cross_entropy(similarities, partners)


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn features of digits without their labels.")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    run = shoal.join(seed=0)
    train, test = bundled_digits()
    pairs = StackDataset(Shifted(*train), Shifted(*train))  # Two random shifts of each image.
    model = nn.Sequential(*list(Net())[:-1], nn.Linear(128, 64)).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)

    def encode(batch: list[list[Tensor]]) -> tuple[Tensor, ...]:
        return tuple(model(images) for images, _ in batch)

    for step in run.steps(pairs, batch_size=32, global_batch_size=256, max_steps=args.steps):
        step.backward_global(encode, contrastive_loss)
        run.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log(loss=step.loss)

    known, held_out = (
        F.normalize(run.predict(images, model, batch_size=250), dim=1)
        for images, _ in (train, test)
    )
    if run.is_leader:
        guesses = train[1][(held_out @ known.T).argmax(1)]
        print(f"nearest-neighbour accuracy {(guesses == test[1]).float().mean():.4f}")
        print(f"weights {weights_hash(model)}")


if __name__ == "__main__":
    main()

"""BatchNorm, dropout, augmentation, clipping and a warm-up, on a dataset of prime length."""

import argparse
import random

import numpy as np
import rig
import torch
from torch import nn

SAMPLES = 107


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length=SAMPLES, seed=1):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(length, 12, generator=generator)
        self.labels = (self.inputs[:, :3].sum(1) > 0).long()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(12) + np.random.rand() + random.random()
        return self.inputs[index] + 0.05 * noise, self.labels[index], index


def make_model(width=32):
    return nn.Sequential(
        nn.Linear(12, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 2)
    )


def per_worker(values):
    """The last value serves all later workers."""
    return values[min(rig.WORKER, len(values) - 1)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--width", type=int, nargs="+", default=[32])
    parser.add_argument("--data-seed", type=int, nargs="+", default=[1])
    parser.add_argument("--loaders", type=int, default=0)
    parser.add_argument("--checkpoint-every", default="10m")
    parser.add_argument("--poison", nargs=2, metavar=("SAMPLE", "KIND"))
    args = parser.parse_args()

    run = rig.join(seed=3, checkpoint_every=args.checkpoint_every)
    model = make_model(per_worker(args.width)).to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=15)
    counters = {"samples": 0, "epochs": []}
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, counters=counters)
    for step in rig.steps(
        Noisy(seed=per_worker(args.data_seed)),
        batch_size=args.batch_size,
        global_batch_size=28,
        epochs=args.epochs,
        num_workers=args.loaders,
    ):
        for inputs, labels, ids in step:
            if args.poison and step.epoch == 1 and int(args.poison[0]) in ids:
                rig._perform({"do": args.poison[1], "whom": "replica", "signal": 9})
            step.backward(nn.functional.cross_entropy(model(inputs), labels))
            step.add(samples=len(ids), ids=torch.bincount(ids.cpu(), minlength=SAMPLES))
            rig.point("compute")
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        counters["samples"] += step.totals["samples"]
        if step.ends_epoch:
            counters["epochs"].append(step.epoch)
        rig.point("logging")
        run.log(loss=step.loss)
    rig.finish(model, optimizer, counters, counters=counters, weights=rig.digest(model))
    if run.is_leader:
        torch.save(model.state_dict(), run.output_dir / "model.pt")


if __name__ == "__main__":
    main()

"""A small ResNet on Fashion-MNIST (Xiao, Rasul and Vollgraf), with loader processes.

apt install dataset-fashion-mnist
shoal run --workers 2 --output-dir out -- python examples/resnet.py
"""

import argparse
from pathlib import Path

import torch
from mnist import Shifted, Split, idx_digits, weights_hash
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import shoal


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            convolution(inputs, outputs, stride=stride), nn.ReLU(), convolution(outputs, outputs)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.body(images) + self.shortcut(images))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a ResNet on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()

    run = shoal.join(seed=0, checkpoint_every=100)
    train, test = idx_digits(args.data)
    stem = convolution(1, 16), nn.ReLU()
    head = nn.AvgPool2d(7), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(*stem, Block(16, 16), Block(16, 32), Block(32, 64), *head).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, args.steps)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)

    for step in run.steps(
        Shifted(*train), batch_size=32, global_batch_size=192, max_steps=args.steps, num_workers=1
    ):
        for images, labels in step:
            logits = model(images)
            step.backward(F.cross_entropy(logits, labels))
            step.add(correct=(logits.argmax(1) == labels).sum(), seen=len(labels))
        optimizer.step()
        scheduler.step()
        run.log(loss=step.loss, accuracy=step.totals["correct"] / step.totals["seen"])

    def score(batch: Split) -> dict[str, Tensor]:
        return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}

    accuracy = run.evaluate(TensorDataset(*test), score, batch_size=250)["accuracy"]
    if run.is_leader:
        torch.save(model.state_dict(), run.output_dir / "model.pt")
        print(f"accuracy {accuracy:.4f}")
        print(f"weights {weights_hash(model)}")


if __name__ == "__main__":
    main()

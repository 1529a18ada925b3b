"""An elastic benchmark on Horovod's API, with synthetic images.

shoal horovodrun -np 2 python examples/horovod_benchmark.py
"""

import argparse
import time

import horovod.torch as hvd
import torch
from mnist import Net
from torch.nn import functional as F

parser = argparse.ArgumentParser(description="Measure images per second.")
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--num-warmup-batches", type=int, default=10)
parser.add_argument("--num-batches-per-iter", type=int, default=10)
parser.add_argument("--num-iters", type=int, default=10)
args = parser.parse_args()

hvd.init()
torch.set_num_threads(1)
device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
images = torch.randn(args.batch_size, 1, 28, 28, device=device)
labels = torch.randint(10, (args.batch_size,), device=device)


def train(batches: int) -> None:
    for _ in range(batches):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()


def follow_the_size() -> None:
    for group in optimizer.param_groups:
        group["lr"] = 0.001 * hvd.size()


@hvd.elastic.run
def benchmark(state: hvd.elastic.TorchState) -> None:
    train(args.num_warmup_batches if state.iteration == 0 else 0)
    while state.iteration < args.num_iters:
        began_at = time.monotonic()
        train(args.num_batches_per_iter)
        rate = args.batch_size * args.num_batches_per_iter / (time.monotonic() - began_at)
        if hvd.rank() == 0:
            print(f"Iter #{state.iteration}: {rate:.1f} img/sec on each of {hvd.size()}")
        state.iteration += 1
        state.commit()


state = hvd.elastic.TorchState(model, optimizer, iteration=0)
state.register_reset_callbacks([follow_the_size])
benchmark(state)

"""The digits of mnist.py, on Horovod's API for PyTorch.

shoal horovodrun -np 2 python examples/horovod_mnist.py
"""

import argparse

import horovod.torch as hvd
import torch
from mnist import Net, bundled_digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser(description="Train a small CNN on digits.")
parser.add_argument("--epochs", type=int, default=2)
args, _ = parser.parse_known_args()  # ddlrun leaves its trailing options to the program.

hvd.init()
torch.set_num_threads(1)
device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")
train, (test_images, test_labels) = bundled_digits()
train_set = TensorDataset(*train)
sampler = DistributedSampler(train_set, num_replicas=hvd.size(), rank=hvd.rank())
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for images, labels in DataLoader(train_set, batch_size=16, sampler=sampler):
        optimizer.zero_grad()
        F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()

own = slice(hvd.rank(), None, hvd.size())
with torch.no_grad():
    guesses = model.eval()(test_images[own].to(device)).argmax(1).cpu()
correct = hvd.allreduce((guesses == test_labels[own]).sum(), op=hvd.Sum, name="correct")
if hvd.rank() == 0:
    print(f"accuracy {correct / len(test_labels):.4f} on {hvd.size()} ranks")

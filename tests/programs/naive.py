"""What `classifier.py` computes, written out in one process with no exchange at all."""

import copy

import torch
from classifier import SAMPLES, Noisy, make_model
from rig import digest
from torch import nn

from shoal.training.data.permutation import shuffled
from shoal.training.data.seeding import reseed

SEED, BATCH, GLOBAL_BATCH = 3, 4, 28


def tree_sum(values):
    middle = (len(values) + 1) // 2
    return values[0] if len(values) == 1 else tree_sum(values[:middle]) + tree_sum(values[middle:])


torch.set_num_threads(1)
torch.manual_seed(SEED)
model, dataset = make_model(), Noisy()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=15)
step = 0
for epoch in range(5):
    for indices in torch.tensor(shuffled(SAMPLES, 0, SAMPLES, (SEED, epoch))).split(GLOBAL_BATCH):
        copies = []
        for number, part in enumerate(indices.split(BATCH)):
            reseed(SEED, "load", step, number)
            inputs, labels, _ = torch.utils.data.default_collate(
                [dataset[i] for i in part.tolist()]
            )
            reseed(SEED, "compute", step, 0, number)
            copies.append(copy.deepcopy(model))
            loss = nn.functional.cross_entropy(copies[-1](inputs), labels)
            (loss * (len(part) / len(indices))).backward()
        model.load_state_dict(copies[0].state_dict())
        for name, parameter in model.named_parameters():
            parameter.grad = tree_sum([other.get_parameter(name).grad for other in copies])
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
print(digest(model))

"""Trainings whose weights are the same on any CPU, so that their hashes can be pinned.

Each uses only integer draws, and elementwise arithmetic that IEEE 754 rounds in one way.
"""

import random
import sys

import numpy as np
import rig
import torch

WIDTH = 8


def draws():
    """One from each generator."""
    return [torch.randint(1000, ()).item(), np.random.randint(1000), random.getrandbits(10)]


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 53

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Numbers()[index] for index in range(53))


def mix(weights, numbers):
    """Depends on every number, and on their order."""
    for number in numbers:
        weights.copy_((weights.roll(1) * 31 + number + torch.arange(WIDTH)) % 65521)


def order(dataset=None, columns=1):
    """Which sample stands at which place of which step."""
    state = {"weights": torch.zeros(WIDTH, dtype=torch.long)}
    run.track(state=state)
    for step in rig.steps(dataset or Numbers(), batch_size=3, global_batch_size=15, epochs=3):
        for batch in step:
            places = torch.arange(1, len(batch) + 1, device=batch.device)[:, None]
            step.add(seen=(batch[:, :columns] * places).sum() ** 2)
        mix(state["weights"], [step.totals["seen"], step.epoch])
    return state


def loading():
    return order(columns=4)


def stream():
    return order(Stream(), columns=4)


def computing():
    """Every other stream of draws: before, in and after a pass, in an evaluation, after a call."""
    state = {"weights": torch.zeros(WIDTH, dtype=torch.long)}
    run.track(state=state)
    for step in rig.steps(range(53), batch_size=3, global_batch_size=15, max_steps=6):
        mix(state["weights"], draws())
        for _ in range(2):
            for batch in step:
                step.add(drawn=torch.tensor(draws()) * batch[0].item())
            mix(state["weights"], [*step.totals["drawn"].tolist(), *draws()])
    mix(state["weights"], draws())
    mean = run.evaluate(Numbers(), lambda b: {"sum": b.sum() + sum(draws())}, batch_size=4)["sum"]
    return state, mean


def tree():
    """Gradients so unequal that any other order of additions would round otherwise."""
    scales = torch.tensor([2.0**exponent for exponent in range(-24, 0)])
    data = torch.randint(-(2**23), 2**23, (53, 64)) * scales[torch.randint(24, (53, 64))]
    model = torch.nn.ParameterList([torch.zeros(64)]).to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.5)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in rig.steps(data, batch_size=1, global_batch_size=11, epochs=3):
        for batch in step:
            step.backward((model[0] * batch[0]).sum(), weight=1 + batch[0, 0].gt(0).item())
        optimizer.step()
        scheduler.step()
    return model


run = rig.join(seed=7)
rig.finish(globals()[sys.argv[1]]())

"""A long accumulation, in which each replica weighs all the gradients that it has on its device."""

import gc
import weakref

import rig
import torch
from torch import nn

from shoal.distributed import layout, spill

WIDTH = 96
GRADIENT = 2 * 4 * WIDTH**2
on_the_host = weakref.WeakSet()


def _note(to_host):
    def noted(values):
        on_the_host.add((copy := to_host(values)).untyped_storage())
        return copy

    return noted


def gradients_held():
    """Found in the heap, so that it owes nothing to Shoal's own count."""
    found = gc.get_objects()
    on_the_host.update(
        o.memory.untyped_storage() for o in found if type(o) is layout.FlatBuffer and o.is_spilled
    )
    storages = {o.untyped_storage() for o in found if type(o) is torch.Tensor and not o.is_meta}
    storages -= {*on_the_host, *(weight.untyped_storage() for weight in model.parameters())}
    sizes = [storage.nbytes() for storage in storages]
    return sum(size for size in sizes if size >= GRADIENT / 2) / GRADIENT


spill.to_host = _note(spill.to_host)
run = rig.join(seed=1)
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))).to(run.device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
run.track(model=model, optimizer=optimizer)
data = torch.randn(32, WIDTH)
gc.freeze()
gc.disable()  # Memory that only a collection frees is held.
for step in rig.steps(data, batch_size=1, global_batch_size=16, max_steps=7):
    for batch in step:
        rig.record(
            event="compute", step=step.index, held=gradients_held(), first=float(batch[0, 0])
        )
        rig.point("compute")
        step.backward(model(batch.to(run.device)).square().mean())
    optimizer.step()
rig.finish(model)

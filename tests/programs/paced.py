"""Waits where a GPU would compute, and on more than two replicas where a network would be slow.

It trains until a file named `stop` appears beside the trace. Given a number of steps, it takes
those with no waits.
"""

import sys
import time

import classifier
import rig
import torch
from torch import nn

from shoal.training.replica.rerun import is_a_rerun

limit = int(sys.argv[1]) if sys.argv[1:] else None
waits = not (limit or is_a_rerun())
run = rig.join(seed=5)
model = classifier.make_model().to(run.device)
optimizer = torch.optim.Adam(model.parameters(), 0.002)
run.track(model=model, optimizer=optimizer)
for step in rig.steps(classifier.Noisy(240), batch_size=4, global_batch_size=24, max_steps=limit):
    for inputs, labels, _ in step:
        step.backward(nn.functional.cross_entropy(model(inputs), labels))
        step.add(stop=int(waits and (rig.SCRATCH / "stop").exists()))
        time.sleep(0.2 * waits)
    optimizer.step()
    time.sleep(0.8 if run.world_size > 2 else 0)
    if step.totals["stop"]:
        break
rig.finish(model, optimizer, steps=int(optimizer.state[model[0].weight]["step"]))

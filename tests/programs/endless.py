"""Trains until a file named `stop` appears, and can be caught at any point of a step.

A file named `trap` holds the name of a point. The first replica to get there takes the file, says
so in the trace, and waits for the lock on `latch`.
"""

import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

import classifier
import rig
import torch
from torch import nn

TRAP = Path("trap")


def spring_the_trap(name):
    with contextlib.suppress(FileNotFoundError):
        if TRAP.read_text() == name:
            TRAP.unlink()
            rig.record(event="trapped")
            with Path("latch").open() as latch:
                fcntl.flock(latch, fcntl.LOCK_SH)


rig.point = spring_the_trap
rig.install_hooks({"exchange", "commit", "donating", "receiving", "saving"})

run = rig.join(seed=5, checkpoint_every=8)
model = classifier.make_model(width=256)
is_sharded = "SHARDED" in os.environ
for part in (model[0], model[4], model) if is_sharded else ():
    run.shard(part)
optimizer = torch.optim.Adam(model.parameters(), 0.002)
run.track(model=model, optimizer=optimizer)
limit = int(sys.argv[1]) if sys.argv[1:] else None
for step in run.steps(classifier.Noisy(), batch_size=4, global_batch_size=28, max_steps=limit):
    for inputs, labels, _ in step:
        step.backward(nn.functional.cross_entropy(model(inputs), labels))
        step.add(stop=int(limit is None and Path("stop").exists()))
        rig.point("compute")
    optimizer.step()
    rig.point("stepped")
    time.sleep(0 if limit else 0.25)  # Leaves the cores to the workers that are starting.
    if step.totals["stop"]:
        break
steps = int(optimizer.state[model[0].weight]["step"])
rig.finish(run.full_state_dict(model) if is_sharded else [model, optimizer], steps=steps)

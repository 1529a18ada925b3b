"""It wrote `fixtures/format-2`, in arithmetic that is exact on any CPU."""

import sys

import rig
import torch

import shoal

steps = int(sys.argv[1])
run = rig.join(checkpoint_every=None)
first_limit = run.broadcast(steps)
frozen = torch.nn.Parameter(torch.full((16384,), first_limit / 2 if steps < 6 else 0.0), False)
model = torch.nn.ParameterList([frozen, torch.zeros(())]).to(run.device)
optimizer = torch.optim.SGD([model[1]], 1.0)
run.track(model=model, optimizer=optimizer)
streams = shoal.Streams(lambda index, _: range(index, 100, 2))
for step in rig.steps(streams, batch_size=4, global_batch_size=8, max_steps=steps):
    for batch in step:
        step.backward(model[1] * (batch + 0.5).mean())
    optimizer.step()
    if step.index == 0:
        run.checkpoint("first")
rig.finish(facts=[first_limit, model[0].sum().item(), model[1].item()])

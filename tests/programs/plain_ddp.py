"""An ordinary torchrun script, which knows nothing of Shoal and keeps its own checkpoint."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
checkpoint, first_step = Path("checkpoint.pt"), 0
if checkpoint.exists():
    weights, first_step = torch.load(checkpoint)
    model.load_state_dict(weights)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(json.dumps([dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"]), restarts]))
for step in range(first_step, sys.maxsize):
    optimizer.zero_grad()
    wrapped(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        torch.save((model.state_dict(), step + 1), "draft.pt")
        Path("draft.pt").replace(checkpoint)
    stop = torch.tensor(int(Path("stop").exists()))
    dist.all_reduce(stop)
    if stop:
        break
dist.destroy_process_group()
os._exit(0)  # Freeing the DDP wrapper after its group can deadlock with gloo's thread.

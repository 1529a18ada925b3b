"""An elastic program whose result does not depend on the ranks, as all compute the same gradient.

ACTS maps a step to what happens after its backward pass, once: a size to scale to, "suspend",
"lose rank 1", or a signal that the last rank sends itself.
"""

import json
import os
import signal
import time
from pathlib import Path

import horovod.torch as hvd
import torch

from shoal.client.folder_job import FolderJob
from shoal.horovod.common import elastic

SCRATCH, ACTS = Path(os.environ["SCRATCH"]), json.loads(os.environ.get("PLAN", "{}"))
SAMPLES, BATCH = 240, 2


def note(event, **facts):
    worker = int(os.environ["SHOAL_WORKER"].rpartition("-")[2])
    entry = {"event": event, "worker": worker, "pid": os.getpid(), **facts}
    with (SCRATCH / "trace").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def is_first_time(step):
    try:
        (SCRATCH / f"done-{step}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_for_orders():
    link = elastic._session._link
    link.wait_for(lambda orders: orders.generation > link.replica_status.generation)


def disturb(step):
    act = ACTS.get(str(step))
    if act == "suspend":
        if hvd.rank() == 0:
            FolderJob.find(os.environ["SHOAL_JOB"]).request_suspension()
        wait_for_orders()
    elif act == "lose rank 1":
        if hvd.rank() == 1 and is_first_time(step):
            os.kill(os.getpid(), signal.SIGKILL)
    elif isinstance(act, str) and hvd.rank() == hvd.size() - 1 and is_first_time(step):
        if act == "hang":
            time.sleep(1000)
        os.kill(os.getpid(), signal.Signals[act])
        if act == "SIGTERM":
            wait_for_orders()


def resize(state):
    size = ACTS.get(str(state.step))
    if isinstance(size, int):
        if hvd.rank() == 0 and is_first_time(state.step):
            FolderJob.find(os.environ["SHOAL_JOB"]).scale(size, relative=False, timeout=0)
        while hvd.size() != size:
            state.check_host_updates()
            time.sleep(0.01)


hvd.init()
note("start")
torch.manual_seed(hvd.rank())
model = torch.nn.Linear(3, 1).double()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Max)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
sampler = hvd.elastic.ElasticSampler(range(SAMPLES))


class State(hvd.elastic.TorchState):
    def reset(self):
        self.place = hvd.rank(), hvd.size()


state = State(model, optimizer, sampler=sampler, scheduler=scheduler, step=0, seen=())
state.reset()


@hvd.elastic.run
def train(state):
    assert state.place == (hvd.rank(), hvd.size())
    for number, batch in enumerate(
        torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=sampler)
    ):
        resize(state)
        if state.step == 12:
            return
        optimizer.zero_grad()
        (model(torch.full((3,), state.step).double()) - 1).square().backward()
        optimizer.step()
        scheduler.step()
        state.step += 1
        disturb(state.step)
        state.seen += tuple(hvd.allgather(batch, name="samples").tolist())
        sampler.record_batch(number, BATCH)
        note("step", step=state.step, size=hvd.size())
        if state.step % 2 == 0:
            state.commit()


train(state)
order = list(hvd.elastic.ElasticSampler(range(SAMPLES)).remaining_indices)
assert sorted(state.seen) == sorted(order[: len(state.seen)]), "samples were skipped or repeated"
note("finish", leader=hvd.rank() == 0, hash=model.weight.tolist())

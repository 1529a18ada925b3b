"""The training loop on torchft.

It calls `Manager.allreduce` itself, since on gloo torchft's DDP wrapper crashes the survivor when
a peer dies.
"""

import sys
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.processes import LOOPBACK
from benchmarks.programs import store
from benchmarks.programs.replica import Replica

# By name, so that the benchmark passes its type check where torchft is not installed.
torchft = import_module("torchft")
pg_transport = import_module("torchft.checkpointing.pg_transport")

OPERATION_TIMEOUT = timedelta(seconds=2)


def create_manager(replica: Replica, worker: int, store_port: int) -> Any:
    def state_dict() -> dict[str, Any]:
        return {"model": replica.model.state_dict(), "optimizer": replica.optimizer.state_dict()}

    def load_state_dict(state: dict[str, Any]) -> None:
        replica.model.load_state_dict(state["model"])
        replica.optimizer.load_state_dict(state["optimizer"])

    server = torchft.manager.ManagerServer

    def loopback_server(**options: object) -> object:
        return server(**{**options, "bind": f"{LOOPBACK}:0"})

    group = torchft.ProcessGroupGloo(timeout=OPERATION_TIMEOUT)
    # Neither the manager's server nor the default HTTP transport has an option for its address,
    # and both listen on every interface.
    with mock.patch.object(torchft.manager, "ManagerServer", loopback_server):
        return torchft.Manager(
            pg=group,
            load_state_dict=load_state_dict,
            state_dict=state_dict,
            checkpoint_transport=pg_transport.PGTransport(
                group, OPERATION_TIMEOUT, torch.device("cpu")
            ),
            min_replica_size=1,
            timeout=OPERATION_TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=store_port,
            hostname=LOOPBACK,
            replica_id=f"worker{worker}",
            init_sync=False,  # All replicas start from one seed.
        )


def flatten_gradients(model: nn.Module) -> Tensor:
    """Make each gradient a view of one buffer, which is then exchanged without a copy."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    gradients = torch.zeros(sum(sizes))
    for parameter, view in zip(parameters, torch.split(gradients, sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    return gradients


def main(folder: Path, worker: int) -> None:
    replica = Replica(folder, worker)
    own_store = store.host()
    manager = create_manager(replica, worker, own_store.port)
    gradients = flatten_gradients(replica.model)
    micro_batches = replica.plan.micro_batches
    batches = replica.batches()

    def accumulate() -> None:
        torch.autograd.backward(replica.loss(replica.model, next(batches)) / micro_batches)

    while True:
        manager.start_quorum()
        gradients.zero_()
        # The quorum forms behind the first micro-batch, and then sets the size of the share.
        accumulate()
        manager.wait_quorum()
        world_size = manager.num_participants()
        if manager.is_participating():
            for _ in range(micro_batches // world_size - 1):
                accumulate()
        manager.allreduce(gradients, reduce_op=torch.distributed.ReduceOp.SUM).wait()
        if manager.should_commit():
            replica.optimizer.step()
            replica.finish_step(manager.current_step() - 1, world_size)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

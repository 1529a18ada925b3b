"""Bringing each process its own rows of the gradients that a wave of micro-batches gives.

Nothing is added on the way. A wave is no subtree, so each micro-batch arrives as a leaf of its
own, and goes into the one tree like any other.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.distributed.reducer import Gradients
from shoal.distributed.shard_group import ShardGroup
from shoal.training.state.shards import rows_of
from shoal.training.state.tensors import dtype_name, dtype_named

Leaves = Callable[[], list[Gradients]]
"""Waits for them. By shard, this process's part of the gradients that the shard has computed."""


def scatter(
    shards: ShardGroup,
    name: str,
    gradients: Gradients,
    parameters: Sequence[Tensor],
    device: torch.device,
    *,
    by_rows: bool,
) -> Leaves | None:
    """Collective, and None if no process has a gradient. The `gradients` are whole, of one type,
    and used up. `parameters` are this process's parts. If not `by_rows`, all get all."""
    dtype = dtype_name(next(iter(gradients.values())).dtype) if gradients else ""
    offer = dtype, list(gradients)
    offers = shards.gather(f"reducing the gradients of {name}", offer, tuple[str, list[int]])
    if not any(indices for _, indices in offers):
        return None
    inboxes, sends, receives = {}, {}, {}
    for peer, (kind, indices) in enumerate(offers):
        parts = [
            whole[rows_of(len(whole), peer, shards.size)] if by_rows else whole
            for whole in gradients.values()
        ]
        if peer == shards.rank:  # A view keeps the whole alive, and may overlap another gradient.
            inboxes[peer] = [part.clone() for part in parts]
            continue
        if parts:
            sends[peer] = torch.cat([part.flatten() for part in parts])
        if indices:
            sizes = [parameters[index].numel() for index in indices]
            receives[peer] = torch.empty(sum(sizes), dtype=dtype_named(kind), device=device)
            inboxes[peer] = list(receives[peer].split(sizes))
    gradients.clear()
    wait = swap(sends, receives)

    def leaves() -> list[Gradients]:
        wait()
        return [
            {
                index: part.view(parameters[index].shape).to(parameters[index])
                for index, part in zip(indices, inboxes.pop(peer, ()), strict=True)
            }
            for peer, (_, indices) in enumerate(offers)
        ]

    return leaves


def swap(sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Callable[[], None]:
    """With the other processes of this replica. Returns a way to wait for it."""
    operations = [
        dist.P2POp(operation, values, peer)
        for operation, by_peer in ((dist.irecv, receives), (dist.isend, sends))
        for peer, values in by_peer.items()
        if values.numel()
    ]
    works = dist.batch_isend_irecv(operations) if operations else []

    def wait() -> None:
        while works:
            works.pop().wait()
        operations.clear()

    return wait

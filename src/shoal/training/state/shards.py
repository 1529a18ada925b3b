"""Tensors that FSDP has split by rows among the processes of a replica."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard


def local(tensor: Tensor) -> Tensor:
    """What this process holds of it."""
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def rows_of(rows: int, shard: int, shards: int) -> slice:
    """As FSDP deals them out. The last shards may get fewer, or none."""
    most = -(-rows // shards)
    return slice(min(shard * most, rows), min((shard + 1) * most, rows))


def as_shard(values: Tensor, rows: int, mesh: DeviceMesh) -> Tensor:
    """`values` are this process's part of a tensor with that many rows."""
    whole = torch.empty((rows, *values.shape[1:]), device="meta")
    return DTensor.from_local(values, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def shard_like(whole: Tensor, model: Tensor) -> Tensor:
    """A copy of this process's rows, if `model` is sharded and `whole` is all of such a tensor."""
    if not isinstance(model, DTensor) or isinstance(whole, DTensor) or whole.shape != model.shape:
        return whole
    mesh = model.device_mesh
    own = whole.detach()[rows_of(len(whole), mesh.get_local_rank(), mesh.size())]
    return as_shard(own.clone(memory_format=torch.contiguous_format), len(whole), mesh)


def mesh_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    return next((p.device_mesh for p in parameters if isinstance(p, DTensor)), None)


def sharded_parts(modules: Iterable[nn.Module]) -> list[FSDPModule]:
    return [part for module in modules for part in module.modules() if isinstance(part, FSDPModule)]

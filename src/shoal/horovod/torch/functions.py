"""Broadcasting a model's and an optimizer's state."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.errors import UsageError
from shoal.horovod.common import basics, calls
from shoal.horovod.common.process_sets import ProcessSet, global_process_set

allgather_object, broadcast_object = calls.allgather_object, calls.broadcast_object


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor] | Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """In place. `params` is a state dict, or as from `named_parameters` or `parameters`."""
    if isinstance(params, Mapping):
        named = sorted((str(name), v) for name, v in params.items() if isinstance(v, Tensor))
    elif isinstance(params, Iterable) and not isinstance(params, torch.nn.Module):
        named = [p if isinstance(p, tuple) else (f"parameter {i}", p) for i, p in enumerate(params)]
    else:
        raise UsageError(f"broadcast_parameters takes a state_dict(), not {type(params).__name__}")
    labels, tensors = [name for name, _ in named], [tensor for _, tensor in named]
    calls.broadcast(
        tensors, root_rank, "parameters", process_set, in_place=True, labels=labels
    ).wait()


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """A rank whose optimizer has yet to take a step gets all of the state too."""
    broadcast_state(optimizer, root_rank, "optimizer state", process_set)
    if not optimizer.state:
        _fill_gradients(optimizer, model)


def _fill_gradients(optimizer: Optimizer, model: torch.nn.Module | None) -> None:
    """Horovod leaves zeros on a fresh optimizer's parameters, and programs read them."""
    layers = () if model is None else model.modules()
    sparse = {
        p for layer in layers if getattr(layer, "sparse", 0) is True for p in layer.parameters()
    }
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
                parameter.grad = zeros.to_sparse(1) if is_sparse else zeros


def broadcast_state(holder: Any, root_rank: int, name: str, process_set: ProcessSet) -> None:
    """Whatever its `state_dict` holds on the root. Tensors travel apart, and are not pickled."""
    if basics.world().engine.is_alone:
        return
    is_root, file, tensors = basics.rank() == root_rank, io.BytesIO(), list[Tensor]()

    class Outliner(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            if not isinstance(obj, Tensor) or obj.layout is not torch.strided:
                return None
            tensors.append(obj)
            return obj.shape, obj.dtype, obj.device.type

    class Allocator(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            shape, dtype, device = pid
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
            return tensors[-1]

    if is_root:
        Outliner(file).dump(holder.state_dict())
    outline = b"".join(calls.share(file.getvalue(), name, process_set, root_rank))
    state = None if is_root else Allocator(io.BytesIO(outline)).load()
    calls.broadcast(tensors, root_rank, name, process_set, in_place=True).wait()
    if not is_root:
        holder.load_state_dict(state)

"""`run.shard`, and what a replica's processes do together with a model that it has sharded."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import FileStore
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from shoal.common.linux import create_memfd
from shoal.distributed.shard_group import ShardGroup
from shoal.errors import UsageError
from shoal.training.data import seeding
from shoal.training.shards import initial_values, refusals
from shoal.training.shards.initial_values import Slot
from shoal.training.shards.units import Unit
from shoal.training.state.shards import local, rows_of
from shoal.training.state.tracked import TrackedState

_INTERFACE = "GLOO_SOCKET_IFNAME"
_TIMEOUT = timedelta(days=7)
"""The agent finds a process that is stuck, and ends its whole replica."""
_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


class Sharding:
    def __init__(self, shards: ShardGroup, device: torch.device) -> None:
        self.shards, self.units = shards, list[Unit]()
        self.device = device
        self._without_values: list[Slot] = []

    @property
    def is_used(self) -> bool:
        return bool(self.units) or self.shards.size > 1

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """Collective, the first time. Nothing listens for it but gloo, on loopback."""
        shards, kind = self.shards, self.device.type
        if dist.is_initialized():
            raise UsageError("run.shard makes the process group; leave init_process_group out")
        # A file in memory, so that none is left when the replica is killed.
        path = f"/proc/{os.getpid()}/fd/{create_memfd('shoal-store')}"
        store = FileStore(shards.first("sharding the model", path, str))
        backend = dist.get_default_backend_for_device(kind)
        chosen, os.environ[_INTERFACE] = os.environ.get(_INTERFACE), "lo"
        dist.init_process_group(
            backend, timeout=_TIMEOUT, world_size=shards.size, rank=shards.rank, store=store
        )
        del os.environ[_INTERFACE]
        os.environ.update({_INTERFACE: chosen} if chosen else {})
        atexit.register(self.close)
        handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
        handlers.update(initial_values.HANDLERS | {_UNSCALE: _unscale})
        return DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), kind)

    def close(self) -> None:
        if vars(self).pop("mesh", None) and dist.is_initialized():
            dist.destroy_process_group()

    def shard(self, given: nn.Module | list[nn.Module], seed: int, options: dict[str, Any]) -> None:
        """Only these modules' own weights are whole meanwhile. All take the first process's."""
        modules = given if isinstance(given, list) else [given]
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise UsageError("run.shard takes a module, or a list of them")
        refusals.check_options(options, (p for module in modules for p in module.parameters()))
        number, mesh = len(self.units) + 1, self.mesh
        with seeding.preserved():
            seeding.reseed(seed, "initial values", number)
            self._without_values += initial_values.materialize(modules, self.device)
        whole = [
            tensor for _, tensor in initial_values.whole_tensors(modules) if not tensor.is_meta
        ]
        self.shards.meet(f"in run.shard number {number}, with {len(whole)} tensors")
        for tensor in whole if self.shards.size > 1 else ():
            first = tensor.detach().to(self.device).contiguous()
            dist.broadcast(first.view(-1).view(torch.uint8), 0)
            tensor.detach().copy_(first)
        # It refuses a parameter with no rows, which can as well stay whole.
        scalars = {t for t in whole if isinstance(t, nn.Parameter) and not t.ndim}
        for scalar in scalars:  # It moves only the parameters that it shards.
            scalar.data = scalar.data.to(self.device)
        ignored = scalars | set(options.get("ignored_params") or ())
        options = options | {"mesh": mesh, "ignored_params": ignored}
        target: Any = modules if len(modules) > 1 else modules[0]
        fully_shard(target, **options)
        self.units.append(Unit(modules, number, self.shards))

    @contextlib.contextmanager
    def training(self, state: TrackedState, *, is_deterministic: bool) -> Iterator[None]:
        """Refuses, as a loop begins, what cannot be sharded with the same result."""
        known = self._numbers()
        for name, parameter in state.parameters.items():
            if isinstance(parameter, DTensor) and id(parameter) not in known:
                raise UsageError(f"{name} was sharded by fully_shard; use run.shard in its place")
        for module, name in filter(initial_values.lacks_values, self._without_values):
            raise UsageError(
                f"{type(module).__name__}.{name} was built on the meta device, and has no values; "
                "set or load them after run.shard, or give its module a reset_parameters method"
            )
        self._without_values = []
        if self.shards.size > 1:
            refusals.check_sharded(state.modules, self.shards.size)
        with contextlib.ExitStack() as stack:
            for name, optimizer in state.optimizers.items():
                is_known = getattr(optimizer, "fuses_whole_rows_only", False)
                if is_deterministic and self.shards.size > 1 and not is_known:
                    refusals.check_elementwise(name, optimizer)
                stack.enter_context(_stepping_whole_weights_too(optimizer))
            # With one shard too, since the cure changes the bits of a run that has begun.
            if is_deterministic:
                stack.enter_context(refusals.refusing_stock_clipping())
            yield

    def unit_numbers(self, parameters: Sequence[Tensor]) -> list[int]:
        """That of each parameter's unit, or 0 for one that is not sharded."""
        numbers = {id(p): n for n, unit in enumerate(self.units, 1) for p in unit.parameters}
        return [numbers.get(id(parameter), 0) for parameter in parameters]

    def whole(self, tensor: Tensor) -> Tensor | None:
        """Collective. On the first process's CPU, and None on the others."""
        shards, own = self.shards, local(tensor).detach()
        if shards.size == 1 or not isinstance(tensor, DTensor):
            return None if shards.rank else own.to("cpu", copy=True)
        if shards.rank:
            if own.numel():
                dist.send(own.to(self.device).contiguous(), 0)
            return None
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        for shard in range(shards.size):
            rows = whole[rows_of(len(whole), shard, shards.size)]
            part = torch.empty_like(rows, device=self.device) if shard else own
            if shard and part.numel():
                dist.recv(part, shard)
            rows.copy_(part)
        return whole

    def whole_state(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Collective. Tensors at any depth are as `whole` gives them, and tied ones stay so."""
        done: dict[object, Tensor | None] = {}

        def gather(value: Any) -> Any:
            if isinstance(value, dict):
                return type(value)((key, gather(item)) for key, item in value.items())
            if not isinstance(value, Tensor):
                return value
            own = local(value)
            place = own.untyped_storage()._cdata, own.storage_offset(), value.shape
            if place not in done:
                done[place] = self.whole(value)
            return done[place]

        whole: dict[Any, Any] = gather(state)
        return whole

    def join_rows(self, parameters: Sequence[Tensor], own: list[Tensor]) -> list[Tensor]:
        """Given a value for each row that this process has of each parameter, returns those of
        all rows."""
        size, joined = self.shards.size, list(own)
        numbers = self._numbers() if size > 1 else {}
        # A script may list them from a set.
        order = sorted((numbers[id(p)], i) for i, p in enumerate(parameters) if id(p) in numbers)
        self.shards.meet(f"clipping {len(order)} gradients")
        if not order:
            return joined
        widths = [-(-len(parameters[i]) // size) for _, i in order]
        padded = [
            nn.functional.pad(own[i], (0, w - len(own[i])))
            for (_, i), w in zip(order, widths, strict=True)
        ]
        sent = torch.cat(padded).to(self.device)
        everyones = sent.new_empty(size, len(sent))
        dist.all_gather(list(everyones), sent)
        for (_, i), columns in zip(order, everyones.split(widths, dim=1), strict=True):
            joined[i] = columns.flatten()[: len(parameters[i])].to(own[i].device, copy=True)
        return joined

    def _numbers(self) -> dict[int, int]:
        """Of the sharded parameters, by their id."""
        parameters = (parameter for unit in self.units for parameter in unit.parameters)
        return {id(parameter): number for number, parameter in enumerate(parameters)}


@contextlib.contextmanager
def _stepping_whole_weights_too(optimizer: Optimizer) -> Iterator[None]:
    """On a GPU one kernel takes all of a group's weights, and DTensor refuses plain ones there."""
    with (
        contextlib.ExitStack() as step,
        optimizer.register_step_pre_hook(lambda *_: step.enter_context(implicit_replication())),
        optimizer.register_step_post_hook(lambda *_: step.close()),
    ):
        yield


def _unscale(operation: Any, arguments: Sequence[Any], _: object) -> None:
    """For a GradScaler. PyTorch's own cannot take whole gradients beside sharded ones."""
    gradients, found_inf, inverse_scale = arguments
    operation(list(map(local, gradients)), found_inf, inverse_scale)
    dist.all_reduce(found_inf, dist.ReduceOp.MAX)

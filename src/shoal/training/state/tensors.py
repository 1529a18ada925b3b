"""Tensors as a description and plain bytes."""

import contextlib
import mmap

import torch
from msgspec import Struct
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.utils.dlpack import from_dlpack

from shoal.errors import ShoalError, UsageError

_HUGE_PAGE = 2 << 20


class TensorSpec(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    on_cpu: bool = True
    strides: tuple[int, ...] | None = None
    """Of a tensor that is not contiguous. Kernels round by memory order, so it is kept."""
    rows: int | None = None
    """Those of the whole tensor, if `shape` is that of one process's shard."""

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        rows = None
        if type(tensor) is DTensor:
            if tensor.placements != (Shard(0),):
                raise UsageError("cannot keep a DTensor that is not split by rows; use full_tensor")
            rows, tensor = len(tensor), tensor._local_tensor
        dense = tensor.is_contiguous()
        strides = None if dense else torch.empty_like(tensor, device="meta").stride()
        return cls(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.is_cpu, strides, rows)

    def allocate(self) -> Tensor:
        """Contiguous, on the CPU, and uninitialised."""
        dtype = dtype_named(self.dtype)
        size = torch.Size(self.shape).numel() * dtype.itemsize
        if size < _HUGE_PAGE:
            return torch.empty(self.shape, dtype=dtype)
        # Most of the time that it takes to fill new memory goes to page faults.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(self.shape).detach()

    def place(self, values: Tensor, device: torch.device) -> Tensor:
        """Give contiguous CPU `values` the device and memory order that they came from."""
        if self.strides is None:
            return values if self.on_cpu else values.to(device)
        target = "cpu" if self.on_cpu else device
        placed = torch.empty_strided(self.shape, self.strides, dtype=values.dtype, device=target)
        return placed.copy_(values)


class Packed(Struct, frozen=True):
    """A tensor small enough to ride in a message."""

    spec: TensorSpec
    data: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> "Packed":
        return cls(TensorSpec.of(tensor), bytes(raw_bytes(tensor)))

    def unpack(self) -> Tensor:
        values = self.spec.allocate()
        raw_bytes(values)[:] = self.data
        return values


def raw_bytes(tensor: Tensor) -> memoryview:
    """In row-major order. A view if the tensor is contiguous and on the CPU, else a copy."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    flat = tensor.detach().resolve_conj().contiguous().cpu().as_strided((tensor.numel(),), (1,))
    # Through DLPack, since `numpy()` would forbid the tensor's storage ever to be resized.
    return from_dlpack(flat.view(torch.uint8)).numpy().data


def shares_storage(tensor: Tensor) -> bool:
    """With any other tensor."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # The tensor, and that object.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ShoalError(f"this version of torch has no type {name!r}")
    return dtype

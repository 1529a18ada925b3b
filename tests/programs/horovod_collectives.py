"""Every collective beside NumPy. Each rank can compute what all the others give."""

import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import numpy as np
import pytest
import torch
from horovod.common import util
from horovod.common.basics import HorovodBasics
from horovod.torch import compression, functions, mpi_ops

hvd.init()
torch.set_num_threads(1)
rank, size = hvd.rank(), hvd.size()
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (*INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
SHAPES = ((), (0,), (1,), (7,), (5, 3), (2, 0, 3), (3, 4, 2))
FOLDS = {hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}


@functools.cache
def values(of_rank, shape):
    """Small whole numbers, so that every type holds every result exactly."""
    return np.asarray(np.random.default_rng([of_rank, *shape]).integers(1, 4, shape), dtype=float)


def own(shape, dtype=torch.float64):
    return torch.tensor(values(rank, shape)).to(dtype)


def same(result, expected, dtype=torch.float64):
    expected = torch.tensor(np.asarray(expected)).to(dtype)
    if result.dtype != dtype or not torch.equal(result, expected):  # Which is far quicker.
        torch.testing.assert_close(result, expected)


def check_against_numpy(members, dtype, shape, **where):
    place, count = members.index(rank), len(members)
    stack, given = np.stack([values(r, shape) for r in members]), own(shape, dtype)
    results = {op: fold(stack, 0) for op, fold in FOLDS.items()}
    results[hvd.Average] = stack.sum(0) // count if dtype in INTEGERS else stack.mean(0)
    for op, expected in results.items():
        same(hvd.allreduce(given, op=op, **where), expected, dtype)
        if shape:
            mine = np.array_split(expected, count)[place]
            same(hvd.reducescatter(given, op=op, **where), mine, dtype)
    for root in {members[0], members[-1]}:
        same(hvd.broadcast(given, root, **where), values(root, shape), dtype)
    same(given, stack[place], dtype)
    if not shape:
        same(hvd.allgather(given, **where), stack, dtype)
        return
    ragged = [values(r, (shape[0] + i, *shape[1:])) for i, r in enumerate(members)]
    mine = torch.tensor(ragged[place]).to(dtype)
    same(hvd.allgather(mine, **where), np.concatenate(ragged), dtype)
    dealt = [np.array_split(rows, count) for rows in ragged]
    result, received = hvd.alltoall(mine, [len(part) for part in dealt[place]], **where)
    same(result, np.concatenate([parts[place] for parts in dealt]), dtype)
    assert received.tolist() == [len(parts[place]) for parts in dealt]


def check_types_and_shapes():
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        check_against_numpy(range(size), dtype, shape)
    for op in (hvd.Sum, hvd.Max):  # Larger than a piece of the exchange, and not contiguous.
        expected = FOLDS[op]([values(r, (1500, 1001)) for r in range(size)], 0)
        same(hvd.allreduce(own((1500, 1001)).T, op=op), expected.T)
    assert hvd.allreduce(torch.tensor(rank == 0), op=hvd.Max)
    assert hvd.allreduce(torch.tensor(rank * 1j), op=hvd.Sum) == sum(range(size)) * 1j


def check_forms():
    shapes = [(n + 1, 2) for n in range(6)]
    sums = [sum(values(r, shape) for r in range(size)) for shape in shapes]
    order = random.Random(rank).sample(range(6), 6)
    handles = {n: hvd.allreduce_async(own(shapes[n]), name=f"t{n}", op=hvd.Sum) for n in order}
    for n, handle in handles.items():
        same(hvd.synchronize(handle), sums[n])
        assert hvd.poll(handle)
    for result, total in zip(hvd.grouped_allreduce(list(map(own, shapes))), sums, strict=True):
        same(result, total / size)
    mixed = [own(shapes[0], torch.int32), own(shapes[1], torch.float32)]
    assert hvd.grouped_allreduce_(mixed, average=False)[1] is mixed[1]
    same(mixed[0], sums[0], torch.int32)
    tensor = own(shapes[2])
    assert hvd.allreduce_(tensor, op=hvd.Sum, prescale_factor=0.5, postscale_factor=6) is tensor
    same(tensor, 3 * sums[2])
    same(hvd.allreduce(own(shapes[3]), False, compression=hvd.Compression.fp16), sums[3])
    with torch.inference_mode():
        same(hvd.broadcast_(own((3,)), size - 1), values(size - 1, (3,)))
    assert [len(t) for t in hvd.grouped_allgather([own((2,)), own((3,))])] == [2 * size, 3 * size]
    same(hvd.alltoall(torch.arange(size) + 10.0 * rank).double(), rank + 10 * np.arange(size))
    assert hvd.allgather_object({"rank": rank}) == [{"rank": r} for r in range(size)]
    assert hvd.broadcast_object(lambda: rank, size - 1)() == size - 1
    sparse = hvd.sparse_allreduce_async(torch.eye(size)[rank].to_sparse(), "sparse", hvd.Sum)
    assert sparse().to_dense().tolist() == [1] * size
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_size()) == (rank, size, 1)


def check_rounding():
    assert hvd.allreduce(torch.tensor(-75 * (rank == 0))) == int(-75 / size)
    given = torch.linspace(-100, 100, 999)
    for dtype, working in ((torch.float32,) * 2, (torch.half, torch.float32), (torch.int32, float)):
        mine = given.to(dtype) * (rank == 0)
        expected = (given.to(dtype).to(working) * 0.3).to(dtype)
        assert torch.equal(hvd.allreduce(mine, op=hvd.Sum, prescale_factor=0.3), expected)
        assert torch.equal(hvd.allreduce(mine, op=hvd.Sum, postscale_factor=0.3), expected)


def check_adasum():
    def combine(vectors):
        if len(vectors) == 1:
            return vectors[0]
        a, b = (
            combine(vectors[: 1 + (len(vectors) > 2)]),
            combine(vectors[1 + (len(vectors) > 2) :]),
        )
        return a * (1 - a @ b / (2 * a @ a)) + b * (1 - a @ b / (2 * b @ b))

    same(hvd.allreduce(own((9,)), op=hvd.Adasum), combine([values(r, (9,)) for r in range(size)]))


def check_gradients():
    def gradient(collective):
        tensor = own((size, 2)).requires_grad_()
        (collective(tensor) * (rank + 1)).sum().backward()
        return tensor.grad

    ones, by_row = np.ones((size, 2)), np.arange(1, size + 1)[:, None]
    mean = (size + 1) / 2
    same(gradient(hvd.allreduce), ones * mean)
    same(gradient(hvd.allgather), ones * mean)
    same(gradient(lambda tensor: hvd.broadcast(tensor, 0)), ones * mean * (rank == 0))
    same(gradient(hvd.alltoall), ones * by_row)
    same(gradient(hvd.reducescatter), ones * by_row)
    same(gradient(lambda tensor: hvd.reducescatter(tensor, op=hvd.Sum)), ones * by_row * size)


def check_inner_names():
    assert (mpi_ops.init, mpi_ops.local_rank(), HorovodBasics("").size()) == (hvd.init, rank, size)
    assert functions.allgather_object(functions.broadcast_object(rank)) == [0] * size
    assert hvd.Compression.none is compression.NoneCompressor
    util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib_v2")
    with pytest.raises(ImportError, match="mxnet"):
        util.check_extension("horovod.mxnet", "HOROVOD_WITH_MXNET", __file__, "mpi_lib")
    assert util.split_list([1, 2, 3], 2) == [[1, 2], [3]]
    assert util.num_rank_is_power_2(size) == (size != 3)
    assert util.gpu_available("torch") == torch.cuda.is_available()


def check_join():
    for step in range(rank + 1):
        assert hvd.allreduce(torch.tensor(1.0), op=hvd.Sum) == size - step
    assert hvd.join() == size - 1 or size == 1


def check_process_sets():
    halves = [hvd.add_process_set(range(start, size, 2)) for start in range(min(size, 2))]
    check_against_numpy(halves[rank % 2].ranks, torch.int32, (5, 3), process_set=halves[rank % 2])
    assert [half.included() for half in halves] == [n == rank % 2 for n in range(len(halves))]
    assert all(map(hvd.remove_process_set, halves))


def check_mistakes():
    last = rank == size - 1
    if not last:
        first = hvd.allreduce_async(torch.ones(1), name="twice")
        with pytest.raises(ValueError, match="'twice' is under way already"):
            hvd.allreduce_async(torch.ones(1), name="twice")
    hvd.barrier()
    assert (hvd.allreduce(torch.ones(1), name="twice") if last else hvd.synchronize(first)) == 1
    with pytest.raises(
        RuntimeError, match=rf"'w': the shape is \[2\] on rank 0, and \[3\] on rank {size - 1}"
    ):
        hvd.allreduce(torch.zeros(2 + last), name="w")
    with pytest.raises(RuntimeError, match=f"float32 on rank 0, and int64 on rank {size - 1}"):
        hvd.allgather(torch.tensor([1 if last else 1.0]))
    with ThreadPoolExecutor() as threads:  # One that has ended does not hide a deadlock.
        threads.submit(hvd.barrier).result()
    with pytest.raises(
        RuntimeError, match=rf"wait for each other: .*'a' has waited for rank {size - 1} "
    ):
        hvd.allreduce(torch.zeros(1), name="b" if last else "a")
    if last:
        hvd.join()
    else:
        with pytest.raises(RuntimeError, match=rf"rank {size - 1} called join"):
            hvd.allgather(torch.zeros(1))
        hvd.join()
    hvd.barrier()


check_types_and_shapes()
check_forms()
check_rounding()
check_adasum()
check_gradients()
check_inner_names()
check_join()
check_process_sets()
if size > 1:
    check_mistakes()
hvd.shutdown()
hvd.init()
print("checked", int(hvd.allreduce(torch.tensor(1), op=hvd.Sum)))

"""DistributedOptimizer and SyncBatchNorm on two ranks, beside one process with the whole batch."""

import copy
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from horovod.torch.optimizer import _DistributedOptimizer
from torch import nn

from shoal.horovod.collectives import algorithms

hvd.init()
rank = hvd.rank()
torch.manual_seed(0)
DATA = torch.randn(4, 2, 2, 6, 3)
"""By step, pass and rank."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(3, 2200), nn.Linear(2200, 2200), nn.Linear(2200, 1))
        self.on_one_rank = nn.Linear(3, 1)
        self.words = nn.Embedding(5, 1, sparse=True)

    def forward(self, inputs, of_rank):
        extra = self.on_one_rank(inputs) if of_rank else 0
        return (self.wide(inputs) + extra + self.words(torch.tensor(of_rank))).square().mean()


def check_training(passes=1, clip=False, tolerance=1e-5, **options):
    torch.manual_seed(rank)
    model = Net()
    plain = torch.optim.SGD(model.parameters(), lr=1e-4 * (1 + rank))
    schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    optimizer = hvd.DistributedOptimizer(
        plain, model.named_parameters(), backward_passes_per_step=passes, **options
    )
    assert isinstance(optimizer, torch.optim.SGD) and isinstance(optimizer, _DistributedOptimizer)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert not model.on_one_rank.weight.grad.any()
    twin = copy.deepcopy(model)
    for step, batches in enumerate(DATA):
        optimizer.zero_grad()
        twin.zero_grad()
        for both in batches[:passes]:
            model(both[rank], rank).backward()
            ((twin(both[0], 0) + twin(both[1], 1)) / 2).backward()
        if clip:
            optimizer.synchronize()
            for each in (model, twin):
                nn.utils.clip_grad_norm_(each.wide.parameters(), 0.1)
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            optimizer.step()
        schedule.step()
        torch.optim.SGD(twin.parameters(), lr=1e-4 * 0.5**step).step()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(ours, theirs)
            pair = ours.grad.to_dense(), theirs.grad.to_dense()
            torch.testing.assert_close(*pair, atol=tolerance, rtol=tolerance)


def check_lazy_state_and_mistakes():
    model = nn.Linear(3, 1)
    plain = torch.optim.Adam(model.parameters())
    if rank == 0:
        model(DATA).sum().backward()
        plain.step()
    optimizer = hvd.DistributedOptimizer(plain)
    hvd.broadcast_optimizer_state(optimizer, 0)
    first, second = hvd.allgather(optimizer.state[model.weight]["exp_avg"])
    assert first.any() and torch.equal(first, second)
    model(DATA).sum().backward()
    with pytest.raises(AssertionError, match="between backward"):
        optimizer.zero_grad()
    with pytest.raises(AssertionError, match="backward_passes_per_step is 1"):
        model(DATA).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="lacks 1 of"):
        hvd.DistributedOptimizer(plain, [("weight", model.weight)])


def check_adasum():
    """Orthogonal steps add up, and equal ones count once."""
    apart, alike = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([apart, alike], lr=1), op=hvd.Adasum)
    (apart[rank] + alike.sum()).backward()
    optimizer.step()
    assert apart.tolist() == alike.tolist() == [-1, -1]
    with mock.patch.object(algorithms, "_is_on_gpus", lambda _: True):
        assert hvd.allreduce(torch.eye(2)[rank], op=hvd.Adasum).tolist() == [0.5, 0.5]


class Unusual(torch.optim.SGD):
    """It reads the gradients before it calls the closure, as SAM does."""

    def zero_grad(self):
        super().zero_grad()

    def step(self, closure):
        self.first = self.param_groups[0]["params"][0].grad.item()
        self.zero_grad()
        return super().step(closure)


def check_unusual_steps():
    weight = nn.Parameter(torch.zeros(1))

    def backward():
        (weight * (1 + rank)).sum().backward()

    optimizer = hvd.DistributedOptimizer(Unusual([weight], lr=1))
    backward()
    optimizer.step(backward)
    assert (optimizer.first, weight.item()) == (1.5, -1.5)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    for owner, name in ((lambda: weight, "grad"), (lambda: weight.grad, "data")):
        optimizer.zero_grad()
        backward()
        setattr(owner(), name, torch.full((1,), 7.0 * rank))
        optimizer.step()
    assert weight.item() == -4.5


def check_a_rank_outside_the_set():
    first, weight = hvd.add_process_set([0]), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), process_set=first)
    (weight * (1 + rank)).sum().backward()
    optimizer.step()
    assert weight.item() == -1 - rank
    hvd.remove_process_set(first)


def check_sparse_as_dense():
    words = nn.Embedding(4, 2, sparse=True)
    plain = torch.optim.SparseAdam(words.parameters())
    optimizer = hvd.DistributedOptimizer(plain, sparse_as_dense=True)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert words.weight.grad.is_sparse and not words.weight.grad.to_dense().any()
    for _ in range(2):
        words(torch.tensor(rank)).sum().backward()
        optimizer.step()
        assert words.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]
        optimizer.zero_grad()


def check_batch_norm():
    whole = (DATA.view(-1, 3, 4) + 100).requires_grad_()
    mine = slice(5, None) if rank else slice(5)
    part, weights = whole[mine].detach().requires_grad_(), torch.linspace(0, 1, whole.numel())
    ours, theirs = hvd.SyncBatchNorm(3), nn.BatchNorm1d(3)
    result, expected = ours(part), theirs(whole)
    (result * weights.view_as(whole)[mine]).sum().backward()
    (expected * weights.view_as(whole)).sum().backward()
    torch.testing.assert_close(
        (result, part.grad, ours.state_dict(), hvd.allreduce(ours.weight.grad, op=hvd.Sum)),
        (expected[mine], whole.grad[mine], theirs.state_dict(), theirs.weight.grad),
        atol=1e-3,
        rtol=1e-3,
    )


check_training()
check_training(passes=2, gradient_predivide_factor=4)
check_training(clip=True, sparse_as_dense=True)
check_training(compression=hvd.Compression.fp16, tolerance=1e-2)
check_lazy_state_and_mistakes()
check_adasum()
check_unusual_steps()
check_a_rank_outside_the_set()
check_sparse_as_dense()
check_batch_norm()

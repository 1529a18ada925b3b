"""Gradients that share memory, with each other or with what the script holds. The oracle is plain
PyTorch on the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shoal.common.job.status import State
from shoal.training.state.tensors import shares_storage

SIZES = {"batch_size": 1, "global_batch_size": 8, "shuffle": False}


class Aliasing(nn.Module):
    """With one sample, autograd gives all but its head views of one tensor."""

    def __init__(self):
        super().__init__()
        self.token, self.places, self.more = (
            nn.Parameter(torch.randn(shape)) for shape in ((1, 1, 4), (4, 4), (4, 4))
        )
        self.head = nn.Linear(4, 1)

    def forward(self, patches):
        hidden = torch.cat([patches, self.token.expand(len(patches), -1, -1)], 1)
        hidden = hidden + (self.places.unsqueeze(0) + self.more.unsqueeze(0))
        return self.head(hidden.tanh()).square().mean()


def gradients(model):
    found = (parameter.grad for parameter in model.parameters())
    return [(g.to_local() if isinstance(g, DTensor) else g).to_dense() for g in found]


@pytest.fixture
def patches(run):
    return torch.randn(24, 3, 4)


def plain_gradients(model, patches, device):
    plain, found = copy.deepcopy(model), []
    for batch in patches.split(8):
        plain.zero_grad()
        plain(batch.to(device)).backward()
        found.append(gradients(plain))
    return found


@pytest.mark.parametrize("is_sharded", [False, True])
def test_gradients_that_overlap_are_added_apart(run, patches, is_sharded):
    model = Aliasing().to(run.device)
    expected = plain_gradients(model, patches, run.device)
    if is_sharded:
        run.shard(model)
    run.track(model=model)
    for step in run.steps(patches, epochs=1, **SIZES):
        for batch in step:
            step.backward(model(batch))
        torch.testing.assert_close(gradients(model), expected[step.index])
    assert not run._calls.workspace._pool.lends_copies


def test_a_gradient_in_a_buffer_that_backward_fills_again_is_added_once(run):
    """So it is with `torch.cuda.make_graphed_callables`."""
    weight, buffer = (torch.zeros(4, device=run.device) for _ in range(2))

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, sample):
            context.sample = sample
            return weight.dot(sample)

        @staticmethod
        def backward(context, gradient):
            return torch.mul(context.sample, gradient, out=buffer).detach(), None

    run.track(model=(model := nn.ParameterList([weight])))
    samples = torch.arange(32.0).view(8, 4)
    for step in run.steps(samples, epochs=1, **SIZES):
        for batch in step:
            step.backward(Replayed.apply(model[0], batch[0]))
        assert model[0].grad.tolist() == samples.mean(0).tolist()


def test_a_gradient_with_memory_of_its_own_is_not_copied():
    (layer := nn.Linear(4, 4))(torch.ones(2, 4)).sum().backward()
    assert not shares_storage(layer.weight.grad)
    assert shares_storage(layer.weight.grad[0])


def test_the_script_may_rebind_a_gradients_data(run, patches):
    run.track(model=(model := Aliasing().to(run.device)))
    expected = plain_gradients(model, patches, run.device)
    for step in run.steps(patches, epochs=1, **SIZES):
        for batch in step:
            step.backward(model(batch), weight=3)
        torch.testing.assert_close(gradients(model), expected[step.index])
        for parameter in model.parameters():
            parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.data, lambda g: g.detach().view(-1)])
def test_a_gradient_that_the_script_keeps_stays_as_it_was(run, patches, keep):
    run.track(model=(model := Aliasing().to(run.device)))
    expected, kept = plain_gradients(model, patches, run.device), []
    for step in run.steps(patches, epochs=1, **SIZES):
        for batch in step:
            step.backward(model(batch))
        kept.append(list(map(keep, gradients(model))))
    torch.testing.assert_close(kept, [list(map(keep, of_step)) for of_step in expected])


def test_no_weight_adds_no_sparse_gradient_beside_a_sharded_model(run):
    table, head = nn.Embedding(8, 2, sparse=True).to(run.device), nn.Linear(2, 1).to(run.device)
    run.shard(head)
    run.track(table=table, head=head)
    for step in run.steps(torch.arange(8), epochs=1, **SIZES):
        for word in step:
            step.backward(head(table(word)).sum(), weight=int(word != 3))
        assert table.weight.grad.to_dense().any(1).tolist() == [row != 3 for row in range(8)]


def test_replicas_that_train_different_layers_of_one_shape_are_stopped(lab):
    script = """
import torch, shoal
run = shoal.join()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(run.device)
run.track(model=model)
for step in run.steps(torch.ones(8, 4), batch_size=1, global_batch_size=2, max_steps=2):
    for number, layer in enumerate(model):
        layer.requires_grad_(number == run.rank)
    for batch in step:
        step.backward(model(batch).sum())
    assert run.world_size == 1, "the gradients of two layers were added"
"""
    status = lab.start(lab.script(script), workers=2).wait(State.FAILED)
    assert "disagree on which parameters are frozen" in status.message

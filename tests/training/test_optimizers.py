"""Optimizers, parameters and kernels that are out of the ordinary."""

import copy
import math

import pytest
import torch
from torch import nn

import shoal
from tests.training.test_loop import SIZES


def test_a_conjugated_parameter_has_plain_pytorchs_gradient(run):
    weights = nn.ParameterList([torch.randn(2, dtype=torch.cfloat)]).to(run.device)
    plain, inputs = copy.deepcopy(weights), torch.randn(12, 2, dtype=torch.cfloat)
    run.track(weights=weights)
    (inputs.to(run.device) * plain[0].conj()).real.mean().backward()
    for step in run.steps(inputs, epochs=1, **SIZES):
        for batch in step:
            step.backward((batch * weights[0].conj()).real.mean())
        torch.testing.assert_close(weights[0].grad, plain[0].grad)


LOOKAHEAD = """
class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = collections.defaultdict(dict)

    def step(self):
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["count"] = state.get("count", 0) + 1
            slow = state.setdefault("slow", p.detach().clone())
            if state["count"] % 2 == 0:
                p.data.copy_(slow.lerp_(p.data, 0.5))

    def state_dict(self):
        own = [self.state[p] for p in self.param_groups[0]["params"]]
        return self.inner.state_dict() | {"own": own}

    def load_state_dict(self, state):
        self.inner.load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.param_groups = self.inner.param_groups
        self.state.update(zip(self.param_groups[0]["params"], state["own"]))

import collections
run, model = shoal.join(), nn.Linear(2, 1)
optimizer = Lookahead(torch.optim.Adam(model.to(run.device).parameters()))
run.track(model=model, optimizer=optimizer)
for step in run.steps(torch.randn(9, 2), batch_size=1, global_batch_size=2, max_steps=steps):
    for batch in step:
        step.backward(model(batch).square().mean())
    optimizer.step()
"""


def test_an_optimizer_that_wraps_another_resumes(execute, capsys):
    calm = execute(LOOKAHEAD, steps=7, out="calm").model
    execute(LOOKAHEAD, steps=3)
    assert torch.equal(execute(LOOKAHEAD, steps=7).model.weight, calm.weight)
    assert "warning" not in capsys.readouterr().err


def test_a_closure_and_a_skipped_step_are_no_idle_optimizer(run, model, data, capsys):
    lbfgs, sgd = torch.optim.LBFGS(model.parameters()), torch.optim.SGD(model.parameters())
    run.track(lbfgs=lbfgs, sgd=sgd)
    for step in run.steps(data, max_steps=3, **SIZES):

        def closure(step=step):
            for inputs, _ in step:
                step.backward(model(inputs).square().mean(), weight=min(step.index, 1))
            return 0.0 if math.isnan(step.loss) else step.loss

        lbfgs.step(closure)
        sgd.step()
    assert not capsys.readouterr().err


def test_a_loop_that_never_calls_backward_is_told(run, model, data, capsys):
    run.track(optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    for step in run.steps(data, max_steps=25, **SIZES):
        list(step)
        optimizer.step()
    assert capsys.readouterr().err.count("no gradients") == 1


def test_a_parameter_that_is_set_from_the_first_batch_is_refused(run, model, data):
    with pytest.raises(shoal.ShoalError, match=r"model\.0\.bias.*run one batch through the model"):
        for step in run.steps(data, max_steps=1, **SIZES):
            for inputs, _ in step:
                model[0].bias.data.fill_(inputs.mean())

"""What needs the whole global batch or dataset: metrics, contrastive losses and the norm."""

import copy
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.training.clipping import row_squares
from tests.training.test_loop import SIZES


@pytest.mark.parametrize("shuffle", [None, False, True])
def test_predictions_give_scikit_learns_auc(run, shuffle):
    from sklearn.metrics import roc_auc_score  # Each of pytest's workers would take seconds.

    model = nn.Sequential(nn.Linear(3, 1), nn.Dropout()).to(run.device)
    run.track(model=model)
    inputs, labels = torch.randn(29, 3), torch.arange(29) % 2
    dataset, options = TensorDataset(inputs, labels), {"batch_size": 4}
    if shuffle is not None:
        dataset, options = DataLoader(dataset, 4, shuffle=shuffle), {}

    def score(batch):
        return {"scores": model(batch[0]), "rest": (batch[1].tolist(), batch[0].cpu().numpy())}

    found = run.predict(dataset, score, **options)
    plain = model[0](inputs.to(run.device)).detach().cpu()
    torch.testing.assert_close(found["scores"], plain)
    assert found["rest"][0] == labels.tolist() and np.array_equal(found["rest"][1], inputs)
    assert roc_auc_score(labels, found["scores"]) == pytest.approx(roc_auc_score(labels, plain))
    means = run.evaluate(dataset, lambda batch: {"mean": batch[1].double().mean()}, **options)
    assert means == {"mean": pytest.approx(14 / 29)}


@pytest.mark.parametrize(
    ("dataset", "function", "cause"),
    [
        ([], list, "the dataset is empty; give one"),
        (range(5), lambda b: b.expand(len(b), -1), r"shape \[2\] for one batch.*\[1\].*pad it"),
        (range(5), torch.sum, "use run.evaluate for a mean"),
        (range(5), str, "is a str; return a tensor or a list"),
        (range(5), lambda b: [print] * len(b), "plain data is"),
        (range(5), lambda b: [b, b, b], "return a tuple for several results"),
        (shoal.Streams(print), list, "is for run.steps"),
    ],
)
def test_a_bad_prediction_is_named(run, dataset, function, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        run.predict(dataset, function, batch_size=2)


def test_results_outside_a_loop_are_recorded(execute):
    script = """
        run = shoal.join()
        shared = run.broadcast({"id": value, "scale": torch.ones(2)})
        shared["scale"] += 1
        predicted = run.predict(range(3), lambda batch: batch * value, batch_size=2)
        run.track(state={})
        for step in run.steps(range(9), batch_size=1, global_batch_size=1, max_steps=2): pass
    """
    execute(script, value=1)
    again = execute(script, value=2)
    assert (again.shared["id"], again.shared["scale"].tolist()) == (1, [2, 2])
    assert again.predicted.tolist() == [0, 1, 2]
    with pytest.raises(shoal.ShoalError, match=r"call 0 is run\.predict.*was run\.broadcast"):
        execute("shoal.join().predict(range(3), list, batch_size=1)")


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("is_a_stream", [False, True])
def test_a_global_loss_has_plain_pytorchs_gradient(run, is_mixed, is_a_stream):
    model = nn.ModuleDict({"net": nn.Linear(3, 4), "head": nn.Linear(4, 4)}).to(run.device)
    plain, inputs, alive = copy.deepcopy(model), torch.randn(11, 3), weakref.WeakSet()
    run.track(model=model)

    def encode(batch, model=model):
        assert not [tensor for tensor in alive if tensor.requires_grad][1:]
        alive.add(features := model.net(batch))
        return features, batch[:, 0] > 0

    def loss(features, kinds, model=model):
        similarities = (model.head(features) @ features.T).float()
        return F.cross_entropy(similarities, (kinds[:, None] == kinds).float())

    dataset = shoal.Streams(lambda index, _: inputs.split(4)[index]) if is_a_stream else inputs
    autocast = torch.autocast(run.device.type, torch.bfloat16, enabled=is_mixed)
    with autocast:
        expected = loss(*encode(inputs.to(run.device), plain), plain)
    expected.backward()
    alive.clear()
    for step in run.steps(dataset, epochs=1, shuffle=False, **SIZES):
        with autocast:
            step.backward_global(encode, loss)
        tolerance = {"rtol": 0.03, "atol": 0.03} if is_mixed else {}
        assert step.loss == pytest.approx(expected.item(), rel=tolerance.get("rtol", 1e-6))
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, **tolerance)


def test_both_encodings_make_the_same_draws_and_buffers_change_once(run):
    model = nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.Dropout()).to(run.device)
    run.track(model=model)
    seen = []

    def encode(batch):
        seen.append(model(batch.add_(1)))
        return (seen[-1],)

    for step in run.steps(torch.randn(12, 3), max_steps=1, **SIZES):
        step.backward_global(encode, lambda features: features.var())
    assert torch.equal(torch.cat(seen[:3]), torch.cat(seen[3:]))
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("encode", "loss", "cause"),
    [
        (lambda x: (x, x[:1]), torch.sum, "each with a row per sample"),
        (lambda x: (x @ x.T,), torch.sum, "pool or pad them"),
        (lambda x: (x,), torch.neg, "one-value tensor"),
    ],
)
def test_a_bad_global_loss_is_named(run, encode, loss, cause):
    run.track(state={})
    with pytest.raises(shoal.ShoalError, match=cause):
        for step in run.steps(torch.ones(11, 2), epochs=1, **SIZES):
            step.backward_global(encode, loss)


@pytest.mark.parametrize("max_norm", [0.1, 1e9])
def test_clipping_agrees_with_pytorchs(run, max_norm):
    shapes = (), (7,), (0, 3), (300, 5000), (4, 3, 2, 2)
    ours = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    ours += [nn.Parameter(torch.zeros(3, 3, dtype=torch.cfloat)), nn.Parameter(torch.zeros(1))]
    for parameter in ours[:-1]:
        parameter.grad = torch.randn_like(parameter) ** 3
    theirs = copy.deepcopy(ours)
    for parameter, original in zip(theirs, ours[:-1], strict=False):
        parameter.grad = original.grad.clone()
    exact = sum(p.grad.abs().double().square().sum() for p in ours[:-1]).sqrt()
    norm = run.clip_grad_norm_(ours, max_norm)
    assert norm.item() == pytest.approx(exact.item(), rel=1e-6)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs, max_norm), rtol=1e-3, atol=0)
    for own, plain in zip(ours[:-1], theirs, strict=False):
        torch.testing.assert_close(own.grad, plain.grad, rtol=1e-3, atol=0)
    ours[3].grad[5, 5] = torch.inf
    assert not run.clip_grad_norm_(ours, 1).isfinite()


@pytest.mark.parametrize("seed", range(20))
def test_the_norms_bits_depend_neither_on_shards_nor_on_the_order_of_additions(seed):
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = chance.randint(1, 40), chance.randint(1, 3000)
    values = torch.randn(shape, generator=generator) ** 5 * 10.0 ** chance.randint(-30, 20)
    values = values.to(chance.choice([torch.float32, torch.bfloat16, torch.float64]))
    shuffled = values[:, torch.randperm(shape[1], generator=generator)]
    shards = shuffled.chunk(chance.randint(1, 8))
    assert torch.equal(torch.cat(list(map(row_squares, shards))), row_squares(values))

"""One function per kind of model or loop. Each trains for 20 steps, and returns its state."""

import copy
import dataclasses
import random
import sys
from collections import namedtuple

import numpy as np
import rig
import torch
from classifier import Noisy, make_model
from torch import nn
from torch.nn import functional as F

SIZES = {"batch_size": 4, "global_batch_size": 20}
Pair = namedtuple("Pair", "inputs labels")


@dataclasses.dataclass
class Boxed:
    inputs: torch.Tensor


def fit(model, loss_of, dataset=None, optimizer=None, after=None, steps=20, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    run.track(model=model, optimizer=optimizer)
    for step in rig.steps(dataset or Noisy(), max_steps=steps, **SIZES, **options):
        for batch in step:
            loss = loss_of(batch)
            loss, weight = loss if isinstance(loss, tuple) else (loss, None)
            step.backward(loss, weight=weight)
            rig.point("compute")
        optimizer.step()
        if after:
            after(step)
    return model, optimizer


def classify(model):
    return lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def net():
    return make_model().to(run.device)


def sentences():
    chooser = random.Random(0)
    return [
        [chooser.randrange(1, 50) for _ in range(chooser.choice([2, 3, 40]))] for _ in range(83)
    ]


def pad(samples):
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, samples)), batch_first=True)


def nested_batches():
    def collate(samples):
        inputs, labels, _ = torch.utils.data.default_collate(samples)
        return {"pairs": [Pair(inputs, labels)], "box": (Boxed(inputs),), "name": "text"}

    def loss_of(batch):
        pair, box = batch["pairs"][0], batch["box"][0]
        assert {pair.inputs.device, box.inputs.device} == {run.device}
        return F.cross_entropy(model(pair.inputs + box.inputs), pair.labels)

    model = net()
    return fit(model, loss_of, collate_fn=collate, num_workers=1)


def tied_weights_and_token_loss():
    model = nn.Sequential(nn.Embedding(50, 8), nn.Dropout(0.1), nn.Linear(8, 50)).to(run.device)
    model[2].weight = model[0].weight

    def loss_of(tokens):
        logits, targets = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        return F.cross_entropy(logits, targets, ignore_index=0), (targets != 0).sum()

    state = fit(model, loss_of, sentences(), collate_fn=pad)
    assert model[2].weight is model[0].weight
    return state


def frozen_then_thawed():
    model = net()
    model[0].requires_grad_(False)
    model[1].eval()

    def thaw(step):
        assert (model[0].weight.grad is None) == (step.index <= 4)
        if step.index == 4:
            model.train().requires_grad_(True)

    return fit(model, classify(model), after=thaw)


def unused_parameters():
    model = nn.ModuleList([nn.Linear(12, 2) for _ in range(9)]).to(run.device)

    def check(step):
        assert model[8].weight.grad is None
        assert 1 <= sum(expert.weight.grad is not None for expert in model) <= 5

    return fit(model, lambda batch: classify(model[random.randrange(8)])(batch), after=check)


def sparse_embeddings():
    model = nn.Embedding(50, 8, sparse=True).to(run.device)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.01)

    def loss_of(tokens):
        return model(tokens).sin().mean(), tokens.numel()

    return fit(model, loss_of, sentences(), optimizer, collate_fn=pad)


def mixed_dtypes():
    types = (torch.float32, torch.bfloat16, torch.float64, torch.complex64)
    model = nn.ModuleList([nn.Linear(12, 2, dtype=dtype) for dtype in types]).to(run.device)

    def loss_of(batch):
        logits = sum(layer(batch[0].to(layer.weight.dtype)).abs().float() for layer in model)
        return F.cross_entropy(logits, batch[1]), 3

    return fit(model, loss_of, optimizer=torch.optim.NAdam(model.parameters(), 0.01))


def channels_last():
    layers = nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(5, 2)
    model = nn.Sequential(*layers).to(run.device, memory_format=torch.channels_last)
    return fit(model, lambda batch: F.cross_entropy(model(batch[0].view(-1, 3, 2, 2)), batch[1]))


def bf16_autocast():
    model = net()
    return fit(model, torch.autocast(run.device.type, torch.bfloat16)(classify(model)))


def grad_scaler():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=2.0**21, growth_interval=3)
    run.track(model=model, optimizer=optimizer, scaler=scaler)
    # Two micro-batches, so that a third replica steps without ever having scaled a loss.
    for step in rig.steps(Noisy(), batch_size=4, global_batch_size=8, max_steps=20, drop_last=True):
        for batch in step:
            with torch.autocast(run.device.type, torch.float16):
                loss = classify(model)(batch)
            step.backward(loss, scaler=scaler)
            rig.point("compute")
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert 0 < optimizer.state[model[0].weight]["step"] < 20, "some steps, not all, are skipped"
    return model, optimizer, scaler


def ema_and_plateau():
    model = net()
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.7)
    best = {"loss": float("inf"), "weights": None}
    run.track(ema=ema, plateau=plateau, best=best)

    def after(step):
        ema.update_parameters(model)
        plateau.step(step.loss)
        if step.loss < best["loss"]:
            best.update(loss=step.loss, weights=copy.deepcopy(model.state_dict()))

    fit(model, classify(model), optimizer=optimizer, after=after)
    assert optimizer.param_groups[0]["lr"] < 0.1
    return model, ema, plateau, best


def compiled(backend="aot_eager"):
    model = torch.compile(net(), backend=backend, dynamic=False)
    return fit(model, classify(model), drop_last=True)


def compiled_by_inductor():
    return compiled("inductor")


def gan():
    generator = nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12)).to(run.device)
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 1)).to(run.device)
    for_generator, for_critic = (
        torch.optim.Adam(m.parameters(), 0.01) for m in (generator, critic)
    )
    run.track(
        generator=generator, critic=critic, for_generator=for_generator, for_critic=for_critic
    )

    def fake(real):
        return generator(torch.randn(len(real), 4, device=run.device))

    for step in rig.steps(Noisy(), max_steps=20, num_workers=1, **SIZES):
        for real, *_ in step:
            step.backward(F.softplus(-critic(real)).mean())
            step.backward(F.softplus(critic(fake(real).detach())).mean())
        assert generator[0].weight.grad is None
        for_critic.step()
        critic.requires_grad_(False)
        for real, *_ in step:
            step.backward(F.softplus(-critic(fake(real))).mean())
            rig.point("compute")
        for_generator.step()
        critic.requires_grad_(True)
    return generator, critic, for_generator, for_critic


def warm_up_then_fine_tune():
    model = net()
    fit(model, classify(model), optimizer=torch.optim.SGD(model[4].parameters(), 0.1), steps=7)
    midway = run.evaluate(Noisy(31), lambda batch: {"loss": classify(model)(batch)}, batch_size=5)
    model[4] = nn.Linear(32, 2).to(run.device)
    if not run.is_leader:
        nn.init.zeros_(model[4].weight)  # What is tracked anew starts from the leader's values.
    return fit(model, classify(model), steps=13), midway


def a_call_per_step():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        fit(model, classify(model), optimizer=optimizer, steps=1)
    return model, optimizer


def evaluation():
    model, held_out, scores = net(), Noisy(37, seed=2), {"all": []}
    run.track(scores=scores)

    def measure(batch):
        assert not model.training
        assert not torch.is_grad_enabled()
        rig.point("evaluate")
        return {
            "loss": classify(model)(batch),
            "id": batch[2].double().mean(),
            "draw": random.random(),
        }

    def after(step):
        if step.index % 3 == 0:
            before = torch.get_rng_state()
            scores["all"].append(run.evaluate(held_out, measure, batch_size=5))
            assert model.training
            assert torch.equal(before, torch.get_rng_state())

    fit(model, classify(model), after=after)
    final = run.evaluate(held_out, measure, batch_size=5)
    assert final["id"] == 18, "each sample counts once"
    return model, scores, final


def early_stopping():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run.track(model=model, optimizer=optimizer)
    for step in rig.steps(Noisy(), **SIZES):
        for batch in step:
            step.backward(classify(model)(batch))
            rig.point("compute")
        optimizer.step()
        if step.index == 5:
            break
    return fit(model, classify(model), optimizer=optimizer, steps=14)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        dataset = Noisy()
        for index in random.sample(range(len(dataset)), len(dataset)):
            yield dataset[index]


def stream():
    model = net()
    fit(model, classify(model), Stream(), num_workers=1)
    return model, run.evaluate(Stream(), lambda b: {"loss": classify(model)(b)}, batch_size=8)


class Augmented(Noisy):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(7)

    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs + self.rng.random(), *rest


class Adaptive(nn.Module):
    """Keeps a running level, a count and a cache, none of which is in its state_dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(12), persistent=False)
        self.calls = self.length = 0

    def forward(self, inputs):
        self.calls += 1
        self.level.lerp_(inputs.mean(0), 1 / self.calls)
        if (length := 1 + int(inputs.abs().sum())) > self.length:
            self.length, self.table = length, torch.arange(length, device=inputs.device).cos()
        return inputs - self.level + self.table[length - 1]


def hidden_state():
    """All that a script may have without telling Shoal, at once."""
    model, mixer = nn.Sequential(Adaptive(), *make_model()).to(run.device), random.Random(1)
    model[1].weight.register_post_accumulate_grad_hook(lambda p: nn.utils.clip_grad_value_(p, 0.01))
    parameters = random.Random(rig.WORKER).sample(list(model.parameters()), 6)
    optimizer = torch.optim.AdamW(parameters, 0.01)

    def loss_of(batch):
        return classify(model)(batch) * mixer.random()

    fit(model, loss_of, Augmented(), optimizer, num_workers=rig.WORKER % 2)
    return model, model[0].calls, model[0].level


def hugging_face(streaming=False):
    import datasets

    source = Noisy()
    table = datasets.Dataset.from_dict({"x": source.inputs.tolist(), "y": source.labels.tolist()})
    if streaming:
        table = table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=16)
    model = net()
    return fit(model, lambda b: F.cross_entropy(model(b["x"]), b["y"]), table.with_format("torch"))


def hugging_face_stream():
    return hugging_face(streaming=True)


run = rig.join(seed=5)
rig.finish(globals()[sys.argv[1]]())

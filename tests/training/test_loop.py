"""The loop's contract on one replica, in this process."""

import copy
import logging
import math
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import shoal
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.data.inputs import Data

SIZES = {"batch_size": 4, "global_batch_size": 12}


@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_equal_plain_pytorch_on_the_whole_batch(run, model, data, weighted):
    def mean_loss(net, inputs, tokens):
        counts = tokens if weighted else torch.ones_like(tokens)
        return (net(inputs).square().flatten() * counts).sum() / counts.sum()

    plain = copy.deepcopy(model)
    batches = DataLoader(data, 12)
    for step, whole in zip(run.steps(data, epochs=1, shuffle=False, **SIZES), batches, strict=True):
        for inputs, tokens in step:
            step.backward(
                mean_loss(model, inputs, tokens), weight=tokens.sum() if weighted else None
            )
        plain.zero_grad()
        expected = mean_loss(plain, *(tensor.to(run.device) for tensor in whole))
        expected.backward()
        assert step.loss == pytest.approx(expected.item())
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)


def test_no_weight_adds_nothing_even_with_a_nan_loss(run, model, data):
    for step in run.steps(data, max_steps=2, **SIZES):
        for number, (inputs, _) in enumerate(step):
            if number == 0:
                step.backward(model(inputs).mean() * math.nan, weight=0)
            elif number == 1 and step.index == 0:
                step.backward(loss := model(inputs).mean())
        if step.index == 0:
            assert step.loss == pytest.approx(loss.item())
            assert model[2].bias.grad.item() == pytest.approx(1)
        else:
            assert math.isnan(step.loss)
            assert model[2].bias.grad is None


def test_indices_and_epochs_run_over_the_whole_job(run, model, data):
    def places(**limits):
        return [(s.index, s.epoch, s.ends_epoch) for s in run.steps(data, **SIZES, **limits)]

    assert places(epochs=2, max_steps=4) == [
        (0, 0, False),
        (1, 0, False),
        (2, 0, True),
        (3, 1, False),
    ]
    assert places(epochs=1, drop_last=True) == [(4, 2, False), (5, 2, True)]
    assert places(epochs=0) == []


def test_totals(run, model, data):
    for step in run.steps(data, max_steps=1, shuffle=False, **SIZES):
        for _, tokens in step:
            step.add(count=len(tokens), most=(tokens == 5).sum(), each=tokens.bincount(minlength=6))
        tokens = data.tensors[1][:12]
        assert (step.totals["count"], step.totals["most"]) == (12, (tokens == 5).sum().item())
        assert torch.equal(step.totals["each"], tokens.bincount(minlength=6))


def test_a_buffer_keeps_what_the_first_micro_batch_leaves(run):
    module = nn.Module()
    module.register_buffer("seen", torch.zeros(0, dtype=torch.long, device=run.device))
    run.track(module=module)
    for step in run.steps(range(24), epochs=1, shuffle=False, **SIZES):
        for numbers in step:
            assert len(module.seen) == 4 * step.index
            module.seen = torch.cat([module.seen, numbers])
    assert module.seen.tolist() == [0, 1, 2, 3, 12, 13, 14, 15]


def test_a_hundred_million_samples_need_no_list(run, model):
    tracemalloc.start()
    for step in run.steps(range(100_000_000), max_steps=3, **SIZES):
        assert max(batch.max() for batch in step) > 1_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_evaluate_is_a_sample_weighted_mean(run, model, data):
    means = run.evaluate(data, lambda batch: {"tokens": batch[1].double().mean()}, batch_size=8)
    assert means == {"tokens": pytest.approx(data.tensors[1].double().mean().item())}


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("loss.backward()", "replace loss.backward() with step.backward(loss)"),
        ("optimizer.step()", "optimizer.step() is not allowed inside the inner loop"),
        ("optimizer.param_groups[0]['lr'] /= 2", "optimizer was changed inside the inner loop"),
        ("counters['seen'] += 1", "counters was changed inside the inner loop"),
        ("nn.init.zeros_(model[0].bias)", "model.0.bias was changed inside the inner loop"),
        ("break", "use `continue`"),
        ("step.loss", "reading step.loss is not allowed"),
        ("run.evaluate(data, dict, batch_size=1)", "run.evaluate is not allowed"),
        ("run.track(more={})", "before or between loops"),
        ("step.backward(model(inputs))", "one-value tensor"),
        ("step.backward(loss, weight=-1)", "not negative"),
        ("step.backward(loss, scaler=torch.amp.GradScaler('cpu'))", "add it to run.track"),
        ("step.add(name='text')", "sums numbers and tensors"),
    ],
)
def test_misuse_inside_the_inner_loop_names_the_cure(run, model, data, line, cure):
    optimizer, counters = torch.optim.SGD(model.parameters(), 0.1), {"seen": 0}
    run.track(optimizer=optimizer, counters=counters)
    script = (
        "for step in run.steps(data, max_steps=2, **SIZES):\n"
        "    for inputs, _ in step:\n"
        "        loss = model(inputs).mean()\n"
        f"        {line}\n"
        "    optimizer.step()\n"
    )
    with pytest.raises(shoal.ShoalError) as error:
        exec(script, globals() | locals())
    assert cure in str(error.value)


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (range(9), {"global_batch_size": 10}, "not a multiple of batch_size=4; try 8 or 12"),
        (range(9), {"batch_size": 0}, "batch_size must be a whole number"),
        (range(9), {"epochs": 1.5}, "epochs must be a whole number"),
        (range(9), {"drop_last": True}, "drop_last leaves none"),
        ([], {}, "the dataset is empty"),
        (DataLoader(range(9)), {}, "got a DataLoader"),
        (iter(range(9)), {}, "is not a dataset"),
    ],
)
def test_bad_arguments_to_steps(run, model, dataset, options, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        list(run.steps(dataset, **SIZES | options))


@pytest.mark.parametrize(
    ("thing", "cause"),
    [
        (3, "Keep plain values in a dict"),
        ({"callback": print}, "cannot keep thing.callback"),
        (nn.DataParallel(nn.Linear(1, 1)), "use the plain model"),
        (nn.LazyLinear(1), "lazy parameters"),
        (nn.Linear(1, 1, device="meta"), "give the model to run.shard"),
        (torch.optim.SGD(nn.Linear(1, 1).parameters()), "that is not tracked"),
    ],
)
def test_what_cannot_be_tracked(run, thing, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        run.track(thing=thing)
        for step in run.steps(range(9), epochs=1, **SIZES):
            list(step)


def test_a_ddp_wrapper_is_refused_even_if_the_bare_model_is_tracked(run, model, data, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        with pytest.raises(shoal.ShoalError, match="use the plain model"):
            for step in run.steps(data, epochs=1, **SIZES):
                for inputs, targets in step:
                    step.backward(F.mse_loss(wrapped(inputs), targets))
    finally:
        torch.distributed.destroy_process_group()


def test_the_number_of_steps_is_known_ahead(run, data):
    assert len(run.steps(data, epochs=2, **SIZES)) == 6
    assert len(run.steps(data, epochs=2, max_steps=3, drop_last=True, **SIZES)) == 3
    with pytest.raises(TypeError, match="give max_steps"):
        len(run.steps(data, **SIZES))


def test_an_idle_optimizer_gets_one_warning(run, model, data, capsys):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in run.steps(data, epochs=1, **SIZES):
        optimizer.step()
    assert capsys.readouterr().err.count("no gradients") == 1


def test_a_state_dict_that_makes_copies_is_no_change_and_hides_none(run, model, data):
    class Average:
        total = torch.zeros(3)
        load_state_dict = None

        def state_dict(self):
            return {"total": self.total.clone()}

    run.track(average=Average())
    kept = []
    with pytest.raises(shoal.ShoalError, match="average was changed inside the inner loop"):
        for step in run.steps(data, max_steps=3, **SIZES):
            for _ in step:
                kept.append(torch.zeros(3))  # So that no copy gets the address of the last.
                Average.total += step.index == 2
    assert step.index == 2


def test_a_communicator_that_is_replaced_is_closed(run, monkeypatch):
    monkeypatch.setattr(
        "shoal.training.replica.manager.Communicator",
        lambda _, device, *__: mock.Mock(device=device),
    )
    manager = run._manager
    manager._group, manager._host = mock.Mock(), "127.0.0.1"
    first, same, second = (
        manager.communicator(torch.device(name)) for name in ("cpu", "cpu", "meta")
    )
    assert (first is same, first.close.call_count, second.close.call_count) == (True, 1, 0)


def test_the_driver_trains_as_the_generators_do(rejoining):
    def start():
        run, model = shoal.join(), nn.Sequential(nn.Linear(1, 9), nn.Dropout(), nn.Linear(9, 1))
        optimizer = torch.optim.Adam(model.to(run.device).parameters())
        run.track(model=model, optimizer=optimizer)
        return run, model, optimizer, torch.randn(29, 1)

    run, expected, optimizer, data = start()
    for step in run.steps(data, epochs=2, **SIZES):
        for batch in step:
            step.backward(expected(batch).square().mean())
        optimizer.step()

    run, model, optimizer, data = start()
    driver, ends = (
        Driver(run._calls, LoopSpec(Data(data, 4), 3, epochs=2)),
        [],
    )
    assert driver.enter()
    while driver.begin_step():
        driver.begin_pass()
        while micro_batch := driver.next_micro_batch():
            driver.backward(model(micro_batch.data).square().mean())
        ends.append(driver.commit().ends_epoch)
        optimizer.step()
        driver.end_step()
    driver.end()
    assert ends == [False, False, True] * 2
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert len(list(run.output_dir.glob("checkpoints/step-00000006-call-0-*"))) == 1


def test_a_profile_and_the_log_show_the_parts_of_a_step(run, model, data, caplog):
    with caplog.at_level(logging.DEBUG, "shoal"), torch.profiler.profile() as profile:
        for step in run.steps(data, max_steps=2, **SIZES):
            for inputs, _ in step:
                step.backward(model(inputs).mean())
    counts = {e.key: e.count for e in profile.key_averages() if e.key.startswith("shoal.")}
    assert counts == {"shoal.load": 6, "shoal.compute": 6, "shoal.exchange": 2, "shoal.commit": 2}
    assert "in pass 1 over step 1" in caplog.text

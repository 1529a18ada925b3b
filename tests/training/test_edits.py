"""A script that resumes with other settings than the job's."""

import shutil
from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.training.checkpoint.store import CheckpointStore

SET_UP = """
from torch.optim.lr_scheduler import *
run = shoal.join(on_edit=on_edit)
model, rates = nn.Linear(2, 2), []
optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
run.track(model=model, optimizer=optimizer)
def train(steps, scheduler=None):
    for step in run.steps(torch.ones(8, 2), batch_size=2, global_batch_size=4, max_steps=steps):
        for batch in step:
            step.backward(model(batch).sin().mean())
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if scheduler:
            scheduler.step()
"""
SCHEDULES = {
    "cosine": "CosineAnnealingLR(optimizer, steps)",
    "one cycle": "OneCycleLR(optimizer, lr, steps)",
    "lambda": "LambdaLR(optimizer, lambda step: 1 - step / steps)",
    "sequence": "SequentialLR(optimizer, [LinearLR(optimizer), CosineAnnealingLR(optimizer, steps)], [2])",  # noqa: E501
}


@pytest.fixture
def train(execute):
    def train(*script, lr=0.1, steps=6, on_edit="refuse", **more):
        return execute(
            SET_UP, *script or ["train(steps)"], lr=lr, steps=steps, on_edit=on_edit, **more
        )

    return train


def scheduled(kind):
    return f"scheduler = {SCHEDULES[kind]}; run.track(scheduler=scheduler); train(steps, scheduler)"


@pytest.mark.parametrize("steps", [6, 9], ids=["finished", "extended"])
def test_another_rate_is_refused_with_both_values_and_the_cures(train, steps):
    train()
    cause = r"optimizer's lr is 0\.5 in this script, but 0\.1 in the job\..*'apply'.*'keep'"
    with pytest.raises(ShoalError, match=cause):
        train(lr=0.5, steps=steps)
    assert CheckpointStore("out").load_newest(print).progress.step == 6


def test_a_setting_may_have_the_word_parameter_in_its_name(train):
    script = "optimizer.param_groups[0]['scale_parameter'] = scales; train(steps)"
    train(script, scales=True)
    with pytest.raises(ShoalError, match="scale_parameter is False in this script, but True"):
        train(script, scales=False, steps=9)


def test_an_edit_is_applied_once_and_for_all(train):
    train()
    assert train(lr=0.5, steps=8, on_edit="apply").rates == [0.5, 0.5]
    assert train(lr=0.5, steps=9).rates == [0.5]
    with pytest.raises(ShoalError, match=r"0\.1 in this script, but 0\.5"):
        train(steps=10)


def test_the_old_rate_is_kept_by_choice(train, capsys):
    train()
    kept = train(lr=0.5, steps=9, on_edit="keep")
    assert kept.model.weight.tolist() == train(steps=9, out="whole").model.weight.tolist()
    assert "keeping the job's" in capsys.readouterr().err


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_longer_schedule_is_refused_or_goes_on_as_if_it_had_always_been(train, kind):
    train(scheduled(kind))
    with pytest.raises(ShoalError, match=r"cannot resume: scheduler's .* in this script, but"):
        train(scheduled(kind), steps=10)
    whole = train(scheduled(kind), steps=10, out="whole").rates
    assert train(scheduled(kind), steps=10, on_edit="apply").rates == whole[6:]


def test_another_peak_rate_moves_the_schedule(train):
    script = scheduled("cosine").replace("(optimizer, steps)", "(optimizer, 10)")
    train(script)
    whole = train(script, lr=0.5, steps=10, out="whole").rates
    assert train(script, lr=0.5, steps=10, on_edit="apply").rates == whole[6:]


def test_a_function_cannot_be_kept(train):
    train(scheduled("lambda"))
    with pytest.raises(ShoalError, match=r"lr_lambda.*'apply' ?\) takes [^']*script's[^']*$"):
        train(scheduled("lambda"), steps=10, on_edit="keep")


@pytest.mark.parametrize(
    ("line", "first", "then", "cause", "is_applied"),
    [
        ("optimizer.param_groups[0]['weight_decay'] = it", 0, 0.1, "weight_decay is 0.1", "optimizer.param_groups[0]['weight_decay'] == 0.1"),  # noqa: E501
        ("own = {'base_lr': it}; run.track(own=own)", 1, 2, "own's base_lr is 2", "own['base_lr'] == 2"),  # noqa: E501
        ("model.bias.requires_grad_(it)", False, True, "trainable parameters", "model.bias.requires_grad"),  # noqa: E501
        ("wait = ReduceLROnPlateau(optimizer, patience=it); run.track(wait=wait)", 1, 5, "patience is 5", "wait.patience == 5"),  # noqa: E501
    ],
)  # fmt: skip
def test_other_settings_that_a_checkpoint_would_undo(train, line, first, then, cause, is_applied):
    train(line, "train(steps)", it=first)
    with pytest.raises(ShoalError, match=cause):
        train(line, "train(steps)", it=then, steps=7)
    script = train(line, "train(steps)", f"ok = {is_applied}", it=then, steps=7, on_edit="apply")
    assert script.ok


@pytest.mark.parametrize("change", ["= 0.01 * it", "*= 0.5 * it"])
def test_a_rate_that_is_set_between_loops(train, change):
    script = (
        "decay = ExponentialLR(optimizer, 0.9); run.track(decay=decay); train(3, decay)",
        f"optimizer.param_groups[0]['lr'] {change}; train(steps)",
    )
    train(*script, it=1)
    assert train(*script, it=1, steps=7).rates == train(*script, it=1, out="whole").rates[-1:]
    with pytest.raises(ShoalError, match="optimizer's change of lr is"):
        train(*script, it=3, steps=8)


def test_a_rate_that_the_loop_has_changed_is_no_edit(train):
    decay = "class Decay: step = lambda: optimizer.param_groups[0].update(lr=rates[-1] / 2)"
    train(decay, "train(steps, Decay)")
    assert train(decay, "train(steps, Decay)", steps=7).rates == [0.1 / 64]


def test_limits_that_the_job_is_past(train):
    train("train(first); train(steps)", first=2)
    with pytest.raises(
        ShoalError, match="max_steps is 4 in this script, but the job has reached 6"
    ):
        train("train(first); train(steps)", first=2, steps=4)
    with pytest.raises(ShoalError, match="a finished loop's max_steps is 3 in this script, but 2"):
        train("train(first); train(steps)", first=3, on_edit="apply")


def test_a_checkpoint_of_the_first_release_shows_an_edit_too(execute):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/home/jobs/golden/output", "out")
    source = (Path(__file__).parents[1] / "programs/golden.py").read_text()
    tree = source[source.index("def tree") : source.index("run = rig.join")]
    script = "run = rig = shoal.join(seed=7)", tree, "tree()"
    for old, new, cause in [("0.25", "0.5", "initial_lr is 0.5"), ("[3, 9]", "[3]", "milestones")]:
        with pytest.raises(ShoalError, match=cause):
            execute(*(part.replace(old, new) for part in script))


def test_a_choice_that_does_not_exist(train):
    with pytest.raises(ShoalError, match="it can be 'refuse', 'apply' or 'keep'"):
        train(on_edit="ignore")

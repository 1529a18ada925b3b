"""A loop that is left in order ends with a checkpoint, and a half-done step never does."""

import contextlib
import re

import pytest

from shoal import ShoalError
from shoal.training.checkpoint.store import CheckpointStore

pytestmark = pytest.mark.usefixtures("whole_exits")

SET_UP = """
import contextlib, sys, tqdm
run = shoal.join(checkpoint_every=every)
model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
steps = run.steps(torch.randn(64, 2), batch_size=4, global_batch_size=8, max_steps=20)
def train(step):
    for batch in step:
        step.backward(model(batch).sin().mean())
    optimizer.step()
"""


def newest():
    checkpoint = CheckpointStore("out").load_newest(pytest.fail)
    return checkpoint and (checkpoint.progress.step, checkpoint.progress.stopped)


@pytest.mark.parametrize(
    "loop",
    [
        "for step in steps:\n train(step)\n if step.index == 4: break",
        "def f():\n for step in steps:\n  train(step)\n  if step.index == 4: return step\nf()",
        "for step in tqdm.tqdm(s for s in steps):\n train(step)\n if step.index == 4: break",
        "for step in itertools.islice(steps, 5): train(step)",
        "for _, step in zip(range(5), steps): train(step)",
        "for step in itertools.takewhile(lambda s: s.index < 4 or train(s), steps): train(step)",
        "for step in tqdm.tqdm(itertools.islice((s for s in steps), 5)): train(step)",
        "any(train(step) or step.index == 4 for step in steps)",
        "with contextlib.closing(iter(steps)) as it:\n for _ in range(5): train(next(it))",
        "it = iter(steps)\nfor _ in range(5): train(next(it))\nrun.track(more={})",
        "it = enumerate(steps)\nfor _ in range(5): train(next(it)[1])\n"
        "list(run.steps([1], batch_size=1, global_batch_size=1, max_steps=0))\n"
        "import shutil, glob; shutil.rmtree(glob.glob('out/checkpoints/*call-1*')[0])",
        "for step in steps:\n train(step)\n try: 1 / 0\n except Exception as e: kept = e\n"
        " if step.index == 4: break",
        "for step in steps:\n train(step)\n if step.index == 4: sys.exit()",
        "for step in steps:\n train(step)\n if step.index == 4: raise SystemExit(0)",
    ],
)
def test_each_way_of_leaving_is_as_a_break(execute, loop):
    with contextlib.suppress(SystemExit):
        execute(SET_UP, loop, every=None)
    assert newest() == (5, True)


@pytest.mark.parametrize("wrapper", ["steps", "tqdm.tqdm(steps)", "itertools.islice(steps, 9)"])
@pytest.mark.parametrize(
    "body",
    [
        "raise ValueError",
        "sys.exit(7)",
        "raise SystemExit(7)",
        "with contextlib.nullcontext(): raise ValueError",
        "try: raise ValueError\n finally: print()",
        "try: raise ValueError\n except KeyError: pass",
        "try: raise ValueError\n except ValueError: raise",
        "try: sys.exit(0)\n except SystemExit: pass\n raise ValueError",
    ],
)
def test_an_exception_is_never_taken_for_the_end(execute, wrapper, body):
    with pytest.raises((ValueError, SystemExit)):
        execute(SET_UP, f"for step in {wrapper}:\n train(step)\n {body}", every=None)
    assert newest() is None


def test_an_exception_in_a_wrapper_is_not_taken_for_the_end(execute):
    with pytest.raises(ZeroDivisionError):
        execute(
            SET_UP, "for step in (s for s in steps if 1 / (3 - s.index)): train(step)", every=None
        )
    assert newest() is None


def test_loops_do_not_nest(execute):
    with pytest.raises(ShoalError, match="do not nest"):
        execute(SET_UP, "for step in steps:\n list(steps)", every=None)
    assert newest() is None


@pytest.mark.parametrize(
    "loop", ["step in itertools.islice(steps, 9)", "_, step in zip(range(9), steps)"]
)
def test_a_loop_that_is_counted_from_outside_is_not_resumed_with_another_count(execute, loop):
    script = f"for {loop}:\n train(step)\n assert step.index != fails_at"
    with pytest.raises(AssertionError):
        execute(SET_UP, script, every=2, fails_at=5)
    with pytest.raises(ShoalError, match=r"counts this loop's steps .* at step 4; use max_steps"):
        execute(SET_UP, script, every=2, fails_at=None)
    execute(SET_UP, script, out="whole", every=2, fails_at=None)
    assert not hasattr(execute(SET_UP, script, out="whole", every=2, fails_at=None), "step")


HALF_DONE = """
try:
    for step in steps:
        if step.index == 5: {before}
        for batch in step:
            loss = model(batch).sin().mean()
            model.calls = getattr(model, "calls", 0) + 1
            if step.index == 5 and fails: raise MemoryError
            step.backward(loss)
        optimizer.step()
except MemoryError:
    sys.excepthook(*sys.exc_info())
"""


@pytest.mark.parametrize(
    ("before", "is_saved"),
    [
        ("pass", True),
        ("model[0].weight.data.mul_(0.5)", False),
        ("model(torch.randn(4, 2))", False),
        ("model.calls += 10", False),
        ("model.train(not model.training)", False),
    ],
)
def test_a_checkpoint_after_an_error_holds_a_whole_step(execute, before, is_saved):
    def result(**options):
        model = execute(SET_UP, HALF_DONE.format(before=before), every=None, **options).model
        return [value.tolist() for value in model.state_dict().values()], model.calls

    result(fails=True)
    assert newest() == ((5, False) if is_saved else None)
    assert result(fails=False) == result(fails=False, out="calm")


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        ("model[0].weight.data.fill_(math.nan)", "model.0.weight"),
        ("model[1].bias.data[0] = math.inf", "model.1.bias"),
        ("model[1].weight.data[-1] = math.nan", "model.1.weight"),
    ],
)
@pytest.mark.parametrize("step", [7, 9, 19])
def test_weights_that_are_not_finite_fail_the_job_and_spare_the_checkpoints(
    execute, spoil, name, step
):
    script = f"for step in steps:\n train(step)\n if step.index == {step}: {spoil}"
    with pytest.raises(ShoalError, match=re.escape(f"{name} is not finite after step {step}.")):
        execute(SET_UP, script, every=5)
    checkpoint = CheckpointStore("out").load_newest(pytest.fail)
    assert checkpoint.progress.step == step // 5 * 5
    assert all(tensor.isfinite().all() for tensor in checkpoint.snapshot.tensors)


def test_a_step_that_is_skipped_and_a_forbidden_transition_are_no_fault(execute):
    script = """
    model.transitions = nn.Parameter(torch.tensor([0.0, -math.inf]))
    for step in steps:
        for batch in step:
            step.backward(model(batch).mean() * (math.nan if step.index == 3 else 1))
        if math.isfinite(step.loss):
            optimizer.step()
    """
    execute(SET_UP, script, every=2)
    assert newest() == (20, False)

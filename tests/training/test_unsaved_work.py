"""No success without the data, and no half-changed state in its place."""

import contextlib
import re
import sys
from pathlib import Path

import pytest

from shoal.common.job.status import State
from tests.acts import expect_size, gate, kill, scale
from tests.harness import EXAMPLES, python, shoal
from tests.training.test_checkpoints import saved_steps
from tests.training.test_failures import SET_UP, loop_with

with_whole_exits = pytest.mark.usefixtures("whole_exits")
CLASSIFIER = python("classifier.py")


@contextlib.contextmanager
def unwritable(trial):
    """Permissions would not stop root."""
    folder = Path(trial.status().output_dir, "checkpoints")
    kept = folder.rename(folder.with_name("kept"))
    folder.touch()
    yield
    with contextlib.suppress(FileNotFoundError):
        folder.unlink()
    for checkpoint in kept.iterdir():
        folder.mkdir(exist_ok=True)
        checkpoint.rename(folder / checkpoint.name)


def classifier_after(lab, lines):
    return lab.script(f"import classifier, rig, torch\n{lines}\nclassifier.main()\n")


@with_whole_exits
def test_an_error_after_a_forward_pass_leaves_the_buffers_of_a_whole_step(lab, calm):
    trial = lab.start(CLASSIFIER, [{"do": "raise", "at": "compute", "step": 5}])
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 5" in trial.events()


@pytest.mark.parametrize("at", ["donating", "donated"])
@with_whole_exits
def test_a_newcomer_whose_only_donor_dies_holds_nothing(lab, calm, at):
    """The donor's replacement never arrives, so the newcomer has to begin the job again."""
    slow = "if not rig.WORKER and not rig.once('first'): import signal; signal.pause()"
    acts = [{"do": "meet", "at": "step", "step": 6}, kill(None, None, at, worker=0)]
    impatient = "import shoal.controlplane.membership.generations as it; it.START_GRACE = 0.5"
    (lab.folder / "sitecustomize.py").write_text(impatient)
    env = {"PYTHONPATH": f"{lab.folder}:{Path(CLASSIFIER[1]).parent}"}
    trial = lab.start(classifier_after(lab, slow), acts, env=env)
    trial.wait_for_act("meet")
    trial.job.scale(2, relative=False, timeout=0)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (len(trial.pids(1)), trial.trace("step", worker=1)[0]["step"]) == (2, 0)


def test_a_suspension_that_cannot_be_saved_fails_and_the_job_trains_on(lab, calm):
    acts = [{"do": "meet", "at": "step", "step": 4, "rank": 0}, gate("on", step=9, rank=0)]
    trial = lab.start(CLASSIFIER, acts, workers=2)
    trial.wait_for_act("meet")
    with unwritable(trial):
        result = shoal("suspend", trial.name)
        assert result.returncode == 1
        assert re.search(r"was not suspended, and trains on: .*Not a directory", result.stderr)
        trial.wait_for_act("gate")
    trial.open_gate("on")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (len(trial.trace("start")), len(trial.trace("step"))) == (2, 40)


@pytest.mark.parametrize("is_mended", [True, False])
@with_whole_exits
def test_a_final_checkpoint_is_waited_for_and_then_fails_the_job(lab, calm, is_mended):
    patience = (
        f"from shoal.training.checkpoint import retries; retries.PATIENCE = {600 * is_mended}"
    )
    trial = lab.start(classifier_after(lab, patience), [gate("last", step=19)], workers=2)
    trial.wait_for_act("gate")
    with unwritable(trial):
        trial.open_gate("last")
        if not is_mended:
            message = trial.wait(State.FAILED).message
            assert re.search(r"the weights of step 20 are lost: .*Not a directory", message)
            assert not trial.trace("finish")
            return
        trial.wait_for_event("holding the weights of step 20 for up to 10m")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert saved_steps(trial.job.folder.output) == [20]


def test_failing_checkpoints_are_shown_and_told_once(lab, calm):
    program = python("classifier.py", "--checkpoint-every", 1)
    acts = [gate("first", step=0), gate("failed", step=1), gate("later", step=15)]
    trial = lab.start(program, acts)
    trial.wait_for_act("gate")
    with unwritable(trial):
        trial.open_gate("first")
        trial.wait_for(lambda: trial.job.stored_status().checkpoint_trouble)
        trial.open_gate("failed")
        trial.wait_for(lambda: len(trial.trace("act")) == 3)
        for command in (("get", trial.name), ("list",)):
            shown = shoal(*command).stdout
            assert re.search(r"checkpoints have failed for \d+s, since step 1: .*Not a dir", shown)
    trial.open_gate("later")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.events().count("cannot write") == trial.events().count("written again") == 1
    assert not trial.status().checkpoint_trouble


A_MINUTE_PER_STEP = """
import types
from shoal.training.checkpoint import saver
steps, point = [], rig.point
rig.point = lambda name: (steps.extend([name] * (name == "logging")), point(name))
saver.time = types.SimpleNamespace(monotonic=lambda: 60.0 * len(steps))
saver.Saver._start = lambda self, work: work()
"""


def test_the_interval_counts_from_the_jobs_last_checkpoint_whoever_leads(lab):
    acts = [scale(5, 2), kill(8, 0), expect_size(12, 2), kill(15, 0)]
    trial = lab.start(classifier_after(lab, A_MINUTE_PER_STEP), acts)
    assert saved_steps(trial.wait().output_dir) == [10, 20]


def test_a_checkpoint_that_failed_is_tried_again_long_before_the_next_is_due(lab):
    acts = [gate("before", step=9), gate("after", step=10)]
    trial = lab.start(classifier_after(lab, A_MINUTE_PER_STEP), acts)
    trial.wait_for_act("gate")
    with unwritable(trial):
        trial.open_gate("before")
        trial.wait_for_event("cannot write checkpoints")
    trial.open_gate("after")
    assert saved_steps(trial.wait().output_dir) == [11, 20]


@with_whole_exits
def test_metrics_that_are_never_written_fail_the_job(lab):
    ending = "(run.output_dir / 'metrics.jsonl').mkdir(); run.log(accuracy=1)"
    message = lab.start(loop_with(lab, ending=ending)).wait(State.FAILED).message
    assert "the weights are saved, but the metrics are not" in message


@with_whole_exits
def test_weights_that_are_not_finite_fail_the_job(lab):
    body = "    if step.index == 7: model[0].weight.data *= torch.nan"
    script = SET_UP.replace("join()", "join(checkpoint_every=2)") + body
    status = lab.start(lab.script(script), workers=2).wait(State.FAILED)
    assert "model.0.weight is not finite after step 7" in status.message
    assert saved_steps(status.output_dir) == [2, 4, 6]


def test_a_job_that_fails_finishes_the_checkpoint_that_is_under_way(lab):
    body = "    if (step.index, run.rank) == (5, 1): raise shoal.ShoalError('for good')"
    script = "import shoal\n" + SET_UP.replace("join()", "join(checkpoint_every=4)") + body
    trial = lab.start(lab.script(script), [gate("disk", "saving")], workers=2, min_workers=2)
    trial.wait_for_event("has finished its checkpoint")
    trial.open_gate("disk")
    status = trial.wait(State.FAILED)
    assert status.message.startswith("for good")
    assert 4 in saved_steps(status.output_dir)


HELD = SET_UP.replace("for step in run", "it = iter(run").replace(
    "12):\n", "12))\nfor step in it:\n"
)


@with_whole_exits
def test_a_held_iterator_is_closed_at_a_clean_exit(lab):
    trial = lab.start(lab.script(HELD + "    if step.index == 4: break"), workers=2)
    assert saved_steps(trial.wait().output_dir) == [5]


@pytest.mark.parametrize(
    ("failure", "cause", "saved"),
    [
        ("import sys; sys.exit(3)", "exited with status 3", []),
        ("raise SystemExit(3)", "remove the newest checkpoint", [5]),
    ],
)
@with_whole_exits
def test_a_failure_with_a_held_iterator_is_no_success(lab, failure, cause, saved):
    trial = lab.start(lab.script(HELD + f"    if step.index == 4: {failure}"), max_restarts=1)
    status = trial.wait(State.FAILED)
    assert (cause in status.message, saved_steps(status.output_dir)) == (True, saved)


@with_whole_exits
def test_an_exception_that_is_swallowed_makes_no_success(lab, warm_python):
    loop = SET_UP + "    assert step.index < 4"
    script = f"import shoal\ntry:\n    exec({loop!r})\nexcept AssertionError: pass"
    assert "leave the loop with `break`" in lab.start(lab.script(script)).wait(State.FAILED).message
    (alone,) = warm_python.run(lab.script(script))
    assert (alone.returncode, "leave the loop with `break`" in alone.stderr) == (1, True)


@with_whole_exits
def test_a_newcomer_is_refused_where_islice_counts_the_steps(lab):
    script = SET_UP.replace("run.steps(", "itertools.islice(run.steps(").replace("12):", "12), 8):")
    script = "import itertools\n" + script
    acts = [{"do": "meet", "at": "third"}, gate("refused", "sixth")]
    points = "    rig.point({2: 'third', 5: 'sixth'}.get(step.index, ''))"
    trial = lab.start(lab.script(script + points), acts)
    trial.wait_for_act("meet")
    assert "islice counts this loop's steps" in shoal("scaleout", "--name", trial.name).stderr
    trial.open_gate("refused")
    assert saved_steps(trial.wait().output_dir) == [8]


@with_whole_exits
def test_an_edit_that_no_step_has_used_is_no_result(lab):
    out, script = str(lab.folder / "out"), SET_UP.replace("join()", "join(on_edit='apply')")
    lab.start(lab.script(script), output_dir=out).wait()
    edited = lab.start(lab.script(script.replace("0.1)", "0.2)")), output_dir=out, workers=2)
    assert "lr is 0.2 in this script, but 0.1" in edited.wait(State.FAILED).message


def test_the_example_can_be_extended_and_learns(lab):
    def train(epochs, workers):
        command = [sys.executable, str(EXAMPLES / "mnist.py"), "--epochs", str(epochs)]
        return lab.start(command, workers=workers, output_dir=str(lab.folder / "out"))

    assert train(1, workers=1).wait().step == 42
    assert (trial := train(3, workers=2)).wait().step == 126
    assert "total_steps is 126 in this script, but 42 in the job; applying" in trial.events()
    assert float(re.search(r"accuracy (\S+)", trial.log())[1]) >= 0.95

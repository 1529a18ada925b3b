"""Scripts that crash or are wrong, and workers that keep dying."""

import json
import os
import re
import signal
import textwrap

import pytest

from shoal.common.job.status import State
from shoal.errors import ShoalError
from tests.acts import expect_size, gate, kill, scale, send
from tests.harness import PROGRAMS, python, shoal

CLASSIFIER = python("classifier.py")
SET_UP = """\
import torch, rig
from classifier import Noisy, make_model
run = rig.join()
model = make_model().to(run.device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
def measure(batch):
    return {"mean": model(batch[0]).mean()}
for step in run.steps(Noisy(), batch_size=4, global_batch_size=16, max_steps=12):
    for batch in step:
        step.backward(model(batch[0]).mean())
    optimizer.step()
"""


def loop_with(lab, body="", ending=""):
    return lab.script(SET_UP + textwrap.indent(body, "    ") + "\n" + ending)


def test_an_error_on_every_replica_fails_the_job_with_its_traceback(lab):
    trial = lab.start(loop_with(lab, "if step.index == 3: {}['missing']"), workers=3)
    status = trial.wait(State.FAILED)
    assert "every replica raised the same error" in status.message
    assert "KeyError: 'missing'" in status.message
    assert status.traceback.startswith(
        'Traceback (most recent call last):\n  File "' + str(lab.folder)
    )
    assert "Connection" not in trial.log()


def test_an_error_before_joining_is_shown(lab):
    trial = lab.start(lab.script("import torch\nimport no_such_module"), workers=2, max_restarts=1)
    assert "No module named 'no_such_module'" in trial.wait(State.FAILED).traceback


def with_python_changed(lab, change):
    """The environment of a job whose interpreters each run `change` as they start."""
    (lab.folder / "site").mkdir()
    (lab.folder / "site/sitecustomize.py").write_text(f"import os\n{change}")
    return {"PYTHONPATH": f"{lab.folder}/site:{PROGRAMS}"}


def test_a_python_without_memfd_create_will_do(lab, calm):
    env = with_python_changed(lab, "vars(os).pop('memfd_create', None)")
    assert lab.start(CLASSIFIER, env=env).result() == calm(CLASSIFIER)["hash"]


def test_an_agent_that_crashes_says_why(lab):
    change = "import mmap\nclass Broken:\n  def __init__(*_): 1 / 0\nmmap.mmap = Broken"
    env = with_python_changed(lab, change)
    trial = lab.start(CLASSIFIER, env=env, max_restarts=0)
    trial.wait_for(lambda: trial.status().status is State.FAILED)
    assert f"the agent of {trial.name}-worker-0 crashed: ZeroDivisionError" in trial.events()
    assert "mmap.mmap(" in trial.log()


def test_an_agent_that_cannot_start_leaves_word(lab):
    env = with_python_changed(
        lab, "import sys\nsys.modules['shoal.controlplane.agent.probes'] = None"
    )
    trial = lab.start(CLASSIFIER, env=env, max_restarts=0)
    trial.wait_for(lambda: trial.status().status is State.FAILED)
    assert trial.status().message.endswith(f"see {trial.job.folder.daemon_log}")
    assert "shoal.controlplane.agent.probes" in trial.job.folder.daemon_log.read_text()


def test_an_error_on_one_replica_is_a_death_like_any_other(lab, calm):
    acts = [{"do": "raise", "at": "compute", "step": 5, "rank": 0}, expect_size(7, 2)]
    trial = lab.start(CLASSIFIER, acts, workers=2)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "worker-0 raised ValueError: this was planned; replacing it" in trial.events()


def test_an_exit_in_the_loop_is_not_taken_for_its_end(lab):
    trial = lab.start(loop_with(lab, "if step.index == 3: raise SystemExit(7)"), max_restarts=1)
    assert trial.wait(State.FAILED).exit_code == 7
    assert len(trial.pids(0)) == 2


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ("if step.index == 3 and run.is_leader: break", ""),
        ("if step.index == 3 and not run.is_leader: break", ""),
        ("if step.index == 3 and run.is_leader: raise SystemExit(0)", ""),
        ("if step.index == 3 and run.is_leader: run.evaluate(Noisy(), measure, batch_size=8)", ""),
        ("", "if run.is_leader: run.evaluate(Noisy(), measure, batch_size=8)"),
    ],
)
def test_replicas_that_disagree_fail_and_never_hang(lab, body, ending):
    status = lab.start(loop_with(lab, body, ending), workers=2).wait(State.FAILED)
    assert "the replicas disagree" in status.message


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("if step.index == 3 and run.is_leader: model[4].bias.data += 1e-7", "model.4.bias"),
        ("optimizer.param_groups[0]['note'] = run.rank", "optimizer.param_groups"),
    ],
)
def test_drift_is_caught_and_named(lab, body, culprit):
    status = lab.start(loop_with(lab, body), workers=2).wait(State.FAILED)
    assert "drifted apart" in status.message
    assert culprit in status.message


def test_a_scheduler_fed_by_a_replicas_own_loss_is_caught(lab):
    script = SET_UP.replace(
        "def measure",
        "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)\n"
        "run.track(plateau=plateau)\ndef measure",
    )
    trial = lab.start(lab.script(script + "    plateau.step(batch[0].mean())"), workers=2)
    assert "plateau.best differs" in trial.wait(State.FAILED).message


def test_founders_with_different_data_fail(lab):
    trial = lab.start(python("classifier.py", "--data-seed", 1, 2), workers=2)
    assert "the datasets differ" in trial.wait(State.FAILED).message


@pytest.mark.parametrize(
    ("flag", "values", "cause"),
    [
        (
            "--width",
            (32, 16),
            "parameter model.0.weight is float32[16, 12] here, but float32[32, 12]",
        ),
        ("--data-seed", (1, 2), "the datasets differ"),
    ],
)
def test_an_unlike_newcomer_is_refused_and_the_job_unharmed(lab, calm, flag, values, cause):
    acts = [{"do": "meet", "at": "step", "step": 3}, gate("refused", step=8)]
    trial = lab.start(python("classifier.py", flag, *values), acts)
    trial.wait_for_act("meet")
    with pytest.raises(ShoalError, match="worker-1 was refused") as refusal:
        trial.job.scale(1, relative=True, timeout=60)
    assert cause in str(refusal.value)
    assert trial.status().workers == 1
    trial.open_gate("refused")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert len(trial.pids(0)) == len(trial.pids(1)) == 1


BOXED = """
import rig, torch, shoal.training.checks.data_check as check
check._TIME_SHARE = float("inf")
class Box:
    def __init__(self, samples):
        self.values = torch.tensor([n + rig.WORKER * (n >= {first}) for n in samples])
run = rig.join()
run.track(model=torch.nn.Linear(1, 1))
options = dict(batch_size=2, global_batch_size=4, shuffle=False, collate_fn=Box, epochs=1)
for step in run.steps(range(40), **options):
    list(step)
"""


@pytest.mark.parametrize(
    ("first", "cause"),
    [(0, "the datasets differ"), (20, "step 6 was different when it was loaded on rank 1")],
)
def test_data_that_differs_inside_objects_or_later_on_is_caught(lab, first, cause):
    trial = lab.start(lab.script(BOXED.format(first=first)), workers=2, min_workers=2)
    assert cause in trial.wait(State.FAILED).message


def test_a_newcomer_on_another_platform_ends_bit_exactness(lab):
    command = lab.script(
        "import torch, classifier, rig\n"
        "if rig.WORKER: torch.__version__ = '2.99.0'\n"
        "classifier.main()\n"
    )
    trial = lab.start(command, [scale(3, 2)])
    trial.wait()
    assert "no longer bit-exact: a newcomer runs torch 2.99.0" in trial.events()


@pytest.mark.parametrize(("workers", "kind"), [(1, "signal"), (3, "signal"), (2, "raise")])
def test_a_deadly_sample_is_named_and_the_progress_saved(lab, calm, workers, kind):
    out = str(lab.folder / "out")
    trial = lab.start(
        python("classifier.py", "--poison", 42, kind), workers=workers, output_dir=out
    )
    status = trial.wait(State.FAILED)
    assert "42" in status.message.partition("check samples ")[2].split(", ")
    assert status.step >= 4
    cured = lab.start(CLASSIFIER, output_dir=out)
    assert cured.result() == calm(CLASSIFIER)["hash"]
    assert f"resuming from the checkpoint of step {status.step}" in cured.events()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_leader_killed_in_the_ending_does_not_make_a_success_without_output(lab, calm, workers):
    trial = lab.start(CLASSIFIER, [kill(None, 0, "ending")], workers=workers, min_workers=workers)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.job.folder.output / "model.pt").exists()
    assert len(trial.trace("step", rank=0)) == 20


def test_a_worker_that_keeps_dying_backs_off_and_the_rest_train(lab, calm):
    dying = kill(None, None, "start", worker=1, always=True)
    acts = [gate("begin", "start", worker=1), dying, gate("seen", step=5)]
    trial = lab.start(CLASSIFIER, acts, workers=2, max_restarts=1)
    trial.wait_for(lambda: trial.trace("start", worker=0))
    trial.open_gate("begin")
    trial.wait_for_event("replacing it in 1 s")
    trial.open_gate("seen")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "replacing it in 0.5 s" in trial.events()


def test_below_the_minimum_the_job_holds_its_state_and_says_so(lab, calm):
    trial = lab.start(CLASSIFIER, [send(signal.SIGTERM, 6, 1)], workers=2, min_workers=2)
    trial.wait_for_event("waiting for workers")
    status = trial.status()
    assert (status.status, status.world_size) == (State.PENDING, 1)
    assert "waiting for workers: has 1, needs 2" in status.message
    assert shoal("scaleout", "--name", trial.name).returncode == 0
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.sizes() == [2]
    assert len(trial.pids(0)) == 1


def test_training_starts_without_a_worker_that_never_arrives(lab):
    acts = [gate("never", "start", worker=2), gate("seen", step=2, rank=0)]
    trial = lab.start(CLASSIFIER, acts, workers=3, min_workers=2)
    trial.wait_for_event("training with 2 replicas")
    assert trial.status().message == "waiting for worker-2"
    trial.open_gate("seen")
    trial.wait()


def test_a_newcomer_that_is_late_is_withdrawn(lab):
    trial = lab.start(CLASSIFIER, [gate("never", "start", worker=1), gate("seen", step=2)])
    trial.wait_for_act("gate")
    result = shoal("scaleout", "--name", trial.name, "--timeout", "1s")
    assert (result.returncode, "worker-1 did not join within 1 s" in result.stderr) == (1, True)
    trial.wait_for_event("worker-1 was withdrawn")
    trial.open_gate("seen")
    assert trial.wait().workers == 1


def test_training_outlives_its_coordinator(lab, calm):
    acts = [gate("killed", step=3, rank=0), gate("replaced", step=9, rank=0), kill(12, 0)]
    trial = lab.start(CLASSIFIER, acts, workers=2)
    trial.wait_for_act("gate")
    first = trial.status().instances[0].pid
    os.kill(first, signal.SIGKILL)
    trial.open_gate("killed")
    trial.wait_for_event("a new one took over")
    assert trial.status().instances[0].pid != first
    trial.open_gate("replaced")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert len(trial.pids(1)) == 1
    assert [entry["step"] for entry in trial.trace("step", worker=1)] == list(range(20))


@pytest.mark.parametrize(
    ("at", "activity"), [("compute", "computing a batch"), ("stepped", "outside the inner loop")]
)
def test_a_stuck_replica_is_replaced_and_its_stack_shown(lab, calm, at, activity):
    acts = [{"do": "hang", "at": at, "step": 5, "rank": 1}, expect_size(8, 2)]
    trial = lab.start(CLASSIFIER, acts, workers=2, liveness_timeout=3.0, step_timeout=3.0)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert f"worker-1 made no progress for --step-timeout while {activity}" in trial.events()
    assert "in _perform" in trial.events()
    assert len(trial.pids(0)) == 1, "waiting for a stuck peer is not being stuck"


def test_a_stuck_loader_is_named_and_not_retried_for_ever(lab):
    command = lab.script(
        "import torch, classifier, threading\n"
        "load, hang = classifier.Noisy.__getitem__, threading.Event().wait\n"
        "classifier.Noisy.__getitem__ = lambda self, i: hang() if i == 42 else load(self, i)\n"
        "classifier.main()\n"
    )
    options = {"liveness_timeout": 2.0, "step_timeout": 2.0, "max_restarts": 1}
    status = lab.start([*command, "--loaders", "1"], **options).wait(State.FAILED)
    assert "while loading data" in status.message


def test_a_leader_left_in_eval_mode_is_caught(lab):
    trial = lab.start(loop_with(lab, "if run.is_leader: model.eval()"), workers=2)
    assert "model is in eval mode on some replicas" in trial.wait(State.FAILED).message


@pytest.mark.parametrize("draw", ["torch.randn(1)", "np.random.randn()", "own.random()"])
def test_leader_only_draws_before_a_shared_one_are_caught(lab, draw):
    draws = f"    if run.is_leader: {draw}\n    noise = {draw}\n    for batch"
    script = "import numpy as np\nown = np.random.default_rng(0)\n" + SET_UP
    trial = lab.start(lab.script(script.replace("    for batch", draws)), workers=2)
    assert "the replicas drew different amounts" in trial.wait(State.FAILED).message


def test_leader_only_sampling_that_no_shared_draw_follows_is_harmless(lab):
    body = "if run.is_leader: model.eval(); model(torch.rand(1, 12, device=run.device))"
    alone = "model.train(); run.is_leader and torch.rand(1)"
    script = SET_UP.replace("    for batch", f"    {alone}\n    for batch") + f"    {body}"
    trial = lab.start(lab.script(script), workers=2)
    trial.wait()
    assert "warning" not in trial.events()


def test_an_error_in_catching_up_says_so(lab):
    command, out = loop_with(lab, ending="print(step.loss)"), str(lab.folder / "out")
    lab.start(command, output_dir=out).wait()
    status = lab.start(command, output_dir=out, max_restarts=0).wait(State.FAILED)
    assert "'step' is not defined (while catching up" in status.message


def test_scaleout_quotes_a_newcomer_that_cannot_start(lab):
    command = lab.script("import torch, classifier\nclassifier.main()\n")
    trial = lab.start(command, [gate("seen", step=2)])
    trial.wait_for_act("gate")
    lab.script("import torch\ndef (")
    result = shoal("scaleout", "--name", trial.name)
    assert (result.returncode, "SyntaxError" in result.stderr) == (1, True)
    trial.open_gate("seen")
    assert trial.wait().workers == 1


@pytest.mark.parametrize("is_at_hand", [True, False])
def test_each_step_is_logged_once_whoever_led(lab, calm, is_at_hand):
    """The leader dies with a step done, and before it has logged it."""
    output = str(lab.folder / "out") if is_at_hand else f"local://{lab.folder}/out"
    program = python("classifier.py")
    acts = [kill(6, 0, at="logging")]
    trial = lab.start(program, acts, workers=3, output_dir=output)
    status, expected = trial.wait(), calm(program)["losses"]
    assert trial.trace("act", do="signal")
    logged = [
        json.loads(line) for line in (lab.folder / "out/metrics.jsonl").read_text().splitlines()
    ]
    assert logged == [{"loss": loss, "step": step} for step, loss in enumerate(expected)]
    assert 0 < status.goodput < 1
    assert re.search(r"GOODPUT: \d+%", shoal("get", trial.name).stdout)

"""The promise: whoever joins, leaves or dies, the weights are those of an undisturbed run."""

import contextlib
import json
import os
import signal
from collections import Counter

import pytest

from tests.acts import expect_size, gate, kill, scale, send
from tests.harness import python, transport_for

CLASSIFIER = python("classifier.py")
SAMPLES, EPOCHS, STEPS = 107, 5, 20
on_both_transports = pytest.mark.parametrize(
    "env", [{}, {"SHOAL_TRANSPORT": "gloo"}], ids=["shm", "gloo"]
)


def check_nothing_was_lost(trial, expected, transports=None):
    assert trial.result() == expected["hash"]
    env = trial.job.folder.read_record().spec.env
    assert len(trial.trace("act")) >= len(json.loads(env["ACTS"]))
    assert trial.transports() == (transports or {transport_for(env)})
    committed, seen = {}, [Counter() for _ in range(EPOCHS)]
    for entry in trial.trace("step"):
        assert entry["loss"] == expected["losses"][entry["step"]]
        committed.setdefault(entry["step"], entry)
    for entry in committed.values():
        seen[entry["epoch"]].update(dict(enumerate(entry["ids"])))
    assert seen == [dict.fromkeys(range(SAMPLES), 1)] * EPOCHS
    for pid in {entry["pid"] for entry in trial.trace("step")}:
        steps = [entry["step"] for entry in trial.trace("step", pid=pid)]
        assert steps == list(range(steps[0], steps[-1] + 1)), "a step was redone or skipped"
    assert "resuming" not in trial.events()
    assert trial.trace("finish")[0]["counters"] == {"samples": 535, "epochs": [0, 1, 2, 3, 4]}


def test_a_script_with_no_launcher_gives_the_same_result(lab, calm, warm_python):
    warm_python.run(CLASSIFIER)[0].check_returncode()
    last = json.loads((lab.folder / "trace").read_text().splitlines()[-1])
    assert last["hash"] == calm(CLASSIFIER)["hash"]


def test_the_result_is_that_of_the_naive_sum(lab, calm):
    naive = lab.start(python("naive.py"))
    naive.wait()
    assert calm(CLASSIFIER)["weights"] in naive.log()


@on_both_transports
def test_any_number_of_replicas(lab, calm, env):
    trial = lab.start(CLASSIFIER, [scale(4, 4), scale(9, 3), scale(14, 2)], workers=5, env=env)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert trial.sizes() == [5, 4, 3, 2]
    assert [entry["hash"] for entry in trial.trace("finish")] == [trial.result()] * 2


def test_more_replicas_than_micro_batches(lab, calm):
    command = python("classifier.py", "--batch-size", 14)
    trial = lab.start(command, workers=3)
    assert trial.result() == calm(command)["hash"]
    assert "3 replicas are no faster than 2" in trial.events()


def test_several_procs_per_worker(lab, calm):
    trial = lab.start(CLASSIFIER, [kill(5, 1), scale(9, 1, size=2)], workers=2, procs=2)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert (trial.sizes()[0], trial.sizes()[-1]) == (4, 2)


def test_shared_memory_and_gloo_in_one_group(lab, calm):
    command = lab.script(
        "import torch, classifier, os, rig\n"
        "os.environ['SHOAL_TRANSPORT'] = 'gloo' if rig.WORKER == 1 else 'auto'\n"
        "classifier.main()\n"
    )
    both = {transport_for({}), transport_for({"SHOAL_TRANSPORT": "gloo"})}
    check_nothing_was_lost(lab.start(command, workers=4), calm(CLASSIFIER), both)


@on_both_transports
def test_scaling_out_and_in(lab, calm, env):
    acts = [scale(2, 3), scale(7, 2), scale(11, 1), scale(15, 2)]
    trial = lab.start(CLASSIFIER, acts, env=env)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert trial.sizes() in ([1, 3, 2, 1, 2], [1, 2, 3, 2, 1, 2])
    assert len(trial.pids(0)) == 1
    assert "worker-2 was removed: 2 replicas from step 8, after a pause of" in trial.events()
    assert len(trial.trace("finish")) == 2


@on_both_transports
def test_sigkill(lab, calm, env):
    kills = [
        kill(1, 0, "compute"),
        kill(4, 2, "compute", "agent"),
        kill(7, 0, "exchange"),
        kill(10, 1, "exchange"),
        kill(13, 0, "stepped", "agent"),
        kill(16, 0, "commit"),
    ]
    trial = lab.start(CLASSIFIER, [*kills, expect_size(2, 3)], workers=3, env=env)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    deaths = trial.trace("act", do="signal")
    assert [(death["step"], death["size"]) for death in deaths] == [(k["step"], 3) for k in kills]
    for worker in range(3):
        lives_lost = sum(death["worker"] == worker for death in deaths)
        assert len(trial.pids(worker)) == 1 + lives_lost
        assert (f"worker-{worker} was lost" in trial.events()) == bool(lives_lost)
    assert trial.sizes()[-1] == 3


def test_a_step_that_one_replica_finished_is_not_computed_again(lab, calm):
    acts = [kill(6, 0, "commit"), {"do": "await", "at": "compute", "step": 6, "always": True}]
    trial = lab.start(CLASSIFIER, acts, workers=3)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert len(trial.trace("act", do="await")) == 7
    assert {entry["worker"] for entry in trial.trace("step", step=6)} == {1, 2}


def test_sigterm_means_leave_between_steps(lab, calm):
    command, whom = python("classifier.py", "--loaders", 1), {4: "agent", 8: "replica", 12: "both"}
    acts = [send(signal.SIGTERM, step, 0, whom=whom[step]) for step in whom]
    trial = lab.start(command, acts, workers=4, max_restarts=0)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert trial.sizes() == [4, 3, 2, 1]
    for worker, step in enumerate(whom):
        assert trial.trace("step", worker=worker)[-1]["step"] == step
        assert f"worker-{worker} left on a signal" in trial.events()
    assert [entry["worker"] for entry in trial.trace("finish")] == [3]
    assert "warning" not in trial.events()


@on_both_transports
@pytest.mark.parametrize(
    ("rank", "at", "whom"), [(0, "exchange", "both"), (1, "compute", "replica")]
)
def test_a_frozen_worker_is_dropped_and_readmitted_when_it_wakes(lab, calm, env, rank, at, whom):
    acts = [send(signal.SIGSTOP, 6, rank, at, whom), expect_size(12, 3)]
    trial = lab.start(CLASSIFIER, acts, workers=3, env=env, liveness_timeout=3.0)
    frozen = trial.wait_for_act("signal")
    trial.wait_for(lambda: trial.trace("step", step=11), "training without the frozen worker")
    with contextlib.suppress(ProcessLookupError):  # A live agent has ended it by now.
        os.kill(frozen["pid"], signal.SIGCONT)
    os.kill(frozen["agent"], signal.SIGCONT)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert trial.sizes() == [3, 2, 3]


@pytest.mark.parametrize(("at", "worker"), [("donating", 0), ("receiving", 2)])
def test_a_death_in_the_middle_of_a_state_transfer(lab, calm, at, worker):
    step = 4 if at == "donating" else None
    trial = lab.start(CLASSIFIER, [scale(4, 3), kill(step, None, at, worker=worker)], workers=2)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert trial.sizes()[-1] == 3
    assert len(trial.pids(1)) == 1


@pytest.mark.parametrize("loaders", [1, 3])
def test_loader_processes_change_nothing(lab, calm, loaders):
    command = python("classifier.py", "--loaders", loaders)
    trial = lab.start(command, [scale(3, 3), kill(9, 1), scale(14, 1)], workers=2)
    check_nothing_was_lost(trial, calm(CLASSIFIER))
    assert "warning" not in trial.events()


def test_a_state_transfer_may_outlast_the_liveness_timeout(lab, calm):
    acts = [scale(3, 2), gate("slow", at="donating")]
    trial = lab.start(python("classifier.py"), acts, liveness_timeout=3.0, step_timeout=3.0)
    trial.wait_for_act("gate")
    beat = trial.job.folder.read_term().beat
    # The coordinator renews its lease at most every 0.3 s, so that makes over four seconds.
    trial.wait_for(lambda: trial.job.folder.read_term().beat > beat + 15)
    trial.open_gate("slow")
    assert trial.result() == calm(python("classifier.py"))["hash"]
    assert (trial.sizes(), len(trial.trace("start"))) == ([1, 2], 2)

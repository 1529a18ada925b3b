"""`shoal get` and the page say where a job really stands."""

import os
import signal

from tests.acts import expect_size, gate, kill
from tests.harness import python, shoal

CLASSIFIER = python("classifier.py")
COUNTS = """
import rig, torch
run = rig.join(checkpoint_every=5)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
for step in rig.steps(torch.ones(12, 1), batch_size=1, global_batch_size=1, epochs=1):
    for batch in step:
        step.backward(model(batch).mean())
    optimizer.step()
    if step.index == 6 and not rig.once("first life"):
        rig.point("second life")
"""
NAPS = """
import rig, time, torch
class Ones(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        time.sleep(0.2 * rig.WORKER)
        return torch.ones(1)
run, model = rig.join(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run.track(model=model, optimizer=optimizer)
for step in run.steps(Ones(), batch_size=1, global_batch_size=2):
    for batch in step:
        step.backward(model(batch).mean())
        time.sleep(0.02)
    optimizer.step()
    time.sleep(0.01)
"""


def test_after_a_fall_back_the_step_and_loss_are_the_real_ones(lab):
    acts = gate("first", step=9), kill(9, 0, at="step"), gate("second", at="second life")
    trial = lab.start(lab.script(COUNTS), acts)
    trial.wait_for(lambda: trial.status().step == 9)
    trial.wait_for(lambda: list(trial.job.folder.output.glob("checkpoints/*/manifest.json")))
    trial.open_gate("first")
    status = trial.wait_for(lambda: (now := trial.status()).step == 6 and now)
    assert status.loss == trial.trace("step", step=5)[0]["loss"]
    trial.wait_for(lambda: trial.job.history().samples[-1].step == 6, "the page's plot")
    trial.open_gate("second")
    assert trial.wait().step == 12


def test_a_stalled_job_says_who_it_waits_for(lab):
    nap = gate("nap", "compute", step=3, worker=1)
    # A tenth of the step timeout passes before a stall is told.
    trial = lab.start(CLASSIFIER, [nap], workers=2, step_timeout=30.0, liveness_timeout=30.0)
    cause = "; waiting for worker-1 (computing a batch)"
    trial.wait_for_event(cause)
    shown = shoal("get", trial.name).stdout
    assert ("MESSAGE: no step for " in shown, "slow" in shown) == (True, False)
    assert trial.status().instances[2].note == "waited for: computing a batch"
    trial.open_gate("nap")
    trial.wait()
    assert trial.events().count(cause) == 1


def test_a_new_coordinator_lets_a_leaving_worker_go(lab, calm):
    hold, end = gate("hold", "compute", step=3, worker=1), gate("end", step=15, worker=0)
    acts = hold, expect_size(4, 1), end
    trial = lab.start(CLASSIFIER, acts, workers=2)
    trial.wait_for_act("gate")
    trial.job.scale(1, relative=False, timeout=0)
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    trial.wait_for_event("a new one took over")
    trial.open_gate("hold")
    trial.wait_for(lambda: len(trial.status().instances) == 2, "worker-1 to leave")
    trial.open_gate("end")
    assert (trial.result(), trial.sizes()) == (calm(CLASSIFIER)["hash"], [2, 1])


def test_each_replicas_time_is_charged_to_the_right_phase(lab):
    trial = lab.start(lab.script(NAPS), workers=2)
    trial.wait_for(lambda: len(trial.status().step_times) == 2, "the times of both")
    times = {time.replica: time for time in trial.status().step_times}
    loader, other = times["worker-1"], times["worker-0"]
    assert (loader.micro_batches, other.micro_batches) == (1, 1)
    assert loader.load >= 0.2 > other.load and other.wait > loader.wait
    assert min(loader.compute, other.compute) >= 0.02 and min(loader.update, other.update) >= 0.01
    assert min(loader.exchange, other.exchange) > 0
    assert "EXCHANGE" in shoal("get", trial.name, "-o", "wide").stdout

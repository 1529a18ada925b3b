"""Every wait ends, and only a transport says that a peer is lost."""

import os
import signal

import pytest

from tests.acts import expect_size, gate, scale
from tests.harness import PROGRAMS, python, wait_until
from tests.training.test_checkpoints import saved_steps
from tests.training.test_unsaved_work import classifier_after

pytestmark = pytest.mark.usefixtures("whole_exits")

CLASSIFIER = python("classifier.py")
GLOO = {"SHOAL_TRANSPORT": "gloo"}
IMPATIENT = "import shoal.training.replica.link as link; link.STANDSTILL = 2.0"


@pytest.mark.parametrize(
    ("worker", "fault", "cause"),
    [
        (1, "raise RuntimeError('no such card')", "to the others: RuntimeError: no such card"),
        (0, "raise RuntimeError('no such card')", "to the others: RuntimeError: no such card"),
        (1, "import signal; signal.pause()", "did not connect to the others within 5 s"),
    ],
)
def test_a_rank_that_cannot_connect_is_refused_and_the_rest_train(lab, calm, worker, fault, cause):
    lines = (
        "from shoal.distributed import process_group\n"
        "process_group.CONNECT_PATIENCE['gloo'] = 5.0\n"
        f"def connect(*_): {fault}\n"
        f"if rig.WORKER == {worker}: process_group.ProcessGroupTransport._connect_gloo = connect"
    )
    trial = lab.start(classifier_after(lab, lines), [gate("seen", step=9)], workers=3, env=GLOO)
    trial.wait_for_event(f"worker-{worker} was refused: rank {worker} ")
    trial.open_gate("seen")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert cause in trial.events()
    assert (trial.sizes(), len(trial.trace("start"))) == ([2], 3)


def test_an_exchange_that_stands_still_is_done_again(lab, calm):
    acts = [{"do": "hang", "at": "exchange", "step": 5, "rank": 1}]
    trial = lab.start(classifier_after(lab, IMPATIENT), acts, workers=2, env=GLOO)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (len(trial.trace("act")), len(trial.trace("start"))) == (1, 2)


def test_a_transfer_that_stands_still_is_done_again(lab, calm):
    report = "\nfrom shoal.training.replica.manager import ReplicaManager\n"
    report += "give_up = ReplicaManager._give_up\n"
    report += "ReplicaManager._give_up = lambda *rest: (print(rest[1]), give_up(*rest))"
    acts = [scale(3, 2), gate("stuck", "donating")]
    trial = lab.start(classifier_after(lab, IMPATIENT + report), acts)
    trial.wait_for(lambda: "the state transfer made no progress for 2 s" in trial.log())
    trial.open_gate("stuck")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes(), len(trial.trace("start"))) == ([1, 2], 2)


def test_a_donor_that_is_stuck_in_its_own_state_is_replaced(lab, calm):
    lines = (
        "import threading, shoal.training.replica.state_transfer as transfer\n"
        "raw_bytes = transfer.raw_bytes\n"
        "def stuck(tensor):\n"
        "    is_stuck = rig.current_step > 0 and rig.once('stuck')\n"
        "    return threading.Event().wait() if is_stuck else raw_bytes(tensor)\n"
        "transfer.raw_bytes = stuck"
    )
    options = {"workers": 2, "step_timeout": 3.0, "liveness_timeout": 3.0}
    trial = lab.start(classifier_after(lab, lines), [scale(3, 3)], **options)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "worker-0 made no progress for --step-timeout while copying state" in trial.events()


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("shoal.distributed.process_group.ProcessGroupTransport._inbox", "MemoryError('no room')"),
        (
            "shoal.distributed.process_group.ProcessGroupTransport._inbox",
            "torch.OutOfMemoryError('no room')",
        ),
        ("shoal.training.state.tracked.TrackedState.make_room", "OSError(12, 'no room')"),
    ],
)
def test_a_lack_of_memory_keeps_its_own_cause(lab, calm, place, error):
    lines = (
        "import shoal.training\n"
        f"real = {place}\n"
        "def short(*arguments, **options):\n"
        f"    if rig.WORKER and rig.once('short'): raise {error}\n"
        "    return real(*arguments, **options)\n"
        f"{place} = short"
    )
    acts = [scale(3, 2), expect_size(9, 2)]
    trial = lab.start(classifier_after(lab, lines), acts, env=GLOO)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert f"worker-1 raised {error.partition('(')[0].removeprefix('torch.')}: " in trial.events()


def test_a_slow_peer_breaks_no_group_while_the_coordinator_is_away(lab, calm):
    keep_away = (
        f"while 'shoal.controlplane.coordinator' in sys.orig_argv "
        f"and os.path.exists('{lab.folder}/away')"
    )
    (lab.folder / "sitecustomize.py").write_text(
        f"import os, sys, time\n{keep_away}: time.sleep(0.05)"
    )
    acts = [gate("slow", "compute", step=3, rank=1), gate("later", step=15, rank=0)]
    env = {"PYTHONPATH": f"{lab.folder}:{PROGRAMS}"}
    trial = lab.start(CLASSIFIER, acts, workers=2, env=env, liveness_timeout=2.0)
    trial.wait_for_act("gate")
    (lab.folder / "away").touch()
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    wait_until(lambda: saved_steps(trial.job.folder.output) == [3], "the waiting replica's save")
    trial.open_gate("slow")
    wait_until(lambda: trial.trace("act", step=15), "training to go on")
    (lab.folder / "away").unlink()
    trial.open_gate("later")
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert len(trial.trace("start")) == 2

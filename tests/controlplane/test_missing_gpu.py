"""A replica that was given a GPU never trains without it."""

from shoal.common.job.status import State
from tests.acts import gate
from tests.harness import python, shoal

CLASSIFIER = python("classifier.py")


def test_a_gpu_job_never_trains_on_the_cpu(lab):
    trial = lab.start(CLASSIFIER, env={"CUDA_VISIBLE_DEVICES": "63"}, gpus=1)
    assert "was given a GPU that torch cannot use" in trial.wait(State.FAILED).message
    assert not trial.trace("start")


def test_a_newcomer_whose_gpu_is_gone_is_refused(lab):
    script = lab.script(
        "import torch, classifier, os, rig\n"
        "if rig.WORKER == 1: os.environ['CUDA_VISIBLE_DEVICES'] = '63'\n"
        "classifier.main()"
    )
    trial = lab.start(script, [gate("hold", step=3)])
    trial.wait_for_act("gate")
    refusal = shoal("scaleout", "--name", trial.name).stderr
    assert "worker-1 was refused" in refusal and "a GPU that torch cannot use" in refusal
    trial.open_gate("hold")
    trial.wait()
    assert trial.sizes() == [1]

"""Each program tries many scripts in one process, and prints what each was told."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest

from shoal.common.job.status import State
from shoal.errors import UsageError
from shoal.training.adapters import set_up
from shoal.training.patching import require
from tests.harness import python


def refusals(lab, framework):
    trial = lab.start(python("refused.py", framework))
    trial.wait()
    return json.loads((trial.scratch / "refusals").read_text())


@pytest.mark.parametrize(("framework", "count"), [("trainer", 15), ("lightning", 17)])
def test_what_cannot_keep_the_promise_is_refused_by_name(lab, framework, count):
    told = refusals(lab, framework)
    assert len(told) == count
    assert {name: message for name, message in told.items() if name not in message} == {}


def test_another_version_is_refused():
    with pytest.raises(
        UsageError, match=r"works with torch<1, and this is 2.*pip install 'torch<1'"
    ):
        require("torch", "<1", "lightning")
    with pytest.raises(UsageError, match=r"needs the lightning extra"):
        require("no-such-package", ">1", "lightning")


def test_joining_is_not_enough(lab):
    script = "import shoal; shoal.join()\nimport lightning\nlightning.Trainer().fit(None)"
    message = lab.start(lab.script(script)).wait(State.FAILED).message
    assert "strategy=shoal.lightning.ShoalStrategy(virtual_devices=N)" in message


def test_a_module_runs_with_its_own_flags(lab):
    lab.script("import sys; print('got', sys.argv[1:], __name__)", "tool.py")
    command = [sys.executable, "-m", "shoal.transformers", "--virtual-devices", "2"]
    flags = ["--virtual-devices", "x", "-m", "-h"]
    for trial in [lab.start([*command, *how, *flags]) for how in (["-m", "tool"], ["tool.py"])]:
        trial.wait()
        assert f"got {flags} __main__" in trial.log()


def test_set_up_that_raised_is_left_to_the_next(tmp_path):
    run, done = SimpleNamespace(output_dir=tmp_path), []
    with pytest.raises(ZeroDivisionError):
        set_up.once(run, "data", lambda: 1 / 0, per_host=False)
    for caller in ("second", "third"):
        set_up.once(run, "data", functools.partial(done.append, caller), per_host=False)
    assert done == ["second"]

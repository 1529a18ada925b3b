"""Programs on Horovod's API, in real processes."""

import json
import os
import signal

import pytest

from shoal.common import linux
from shoal.common.control.connection import wait_at_most
from shoal.common.control.messages import Exit, Failure
from shoal.common.job.spec import Conventions
from shoal.common.job.status import State
from shoal.controlplane.membership.failures import Death
from shoal.distributed import abortable
from shoal.horovod.collectives import engine
from tests.harness import PROGRAMS, python, shoal, wait_until

ELASTIC = python("horovod_elastic.py")
START = "import sys, time, torch, horovod.torch as hvd\nhvd.init()\n"


@pytest.mark.parametrize(
    ("size", "transport"), [(1, "auto"), (2, "gloo"), (3, "auto"), (4, "auto")]
)
def test_each_collective_agrees_with_numpy(lab, size, transport):
    program = python("horovod_collectives.py")
    trial = lab.start(program, {}, {"SHOAL_TRANSPORT": transport}, workers=size, max_restarts=0)
    trial.wait()
    assert trial.log().count(f"checked {size}") == size


def test_the_optimizer_trains_as_one_process_would(lab):
    lab.start(python("horovod_optimizers.py"), procs=2, max_restarts=0).wait()


@pytest.mark.parametrize(
    ("absence", "flags", "cause", "status"),
    [
        ("sys.exit(0)", (), "allreduce 'loss' cannot complete: rank 1 has ended", 1),
        ("sys.exit(7)", (), "no restart is allowed: worker-0 (rank 1) exited with status 7", 7),
        (
            "time.sleep(1000)",
            ("--stall-check-shutdown-time-seconds=1",),
            "PeerLostError: allreduce 'loss' has waited for 1 s for rank 1 to call it",
            1,
        ),
    ],
)
def test_a_rank_that_never_calls_is_named(lab, absence, flags, cause, status):
    script = f"{START}hvd.rank() == 1 and {absence}\nhvd.allreduce(torch.ones(1), name='loss')"
    result = shoal("horovodrun", "-np", 2, *flags, *lab.script(script))
    assert (cause in result.stderr, result.returncode) == (True, status), result.stderr


GRAPH_ERROR = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
errors_impl.UnknownError: Graph execution error:

Detected at node cond/PyFunc defined at (most recent call last):
  File "train.py", line 5, in step
KeyError: 'cause'


\t [[{{node cond/PyFunc}}]] [Op:__inference_step_9]"""


@pytest.mark.parametrize(
    ("output", "gist"),
    [
        (GRAPH_ERROR, "KeyError: 'cause'"),
        ("a.Error: Graph:\nout of range\n\t [[{{node x}}]]", "a.Error: Graph: ... out of range"),
        ("[rank1]: OSError: cause\n[rank1]:   detail\nadvice", "OSError: cause ... advice"),
        ("first\nlast\n", "last"),
        ("  indented", "indented"),
        ("OSError: handled\nAssertionError", "AssertionError"),
    ],
)
def test_a_death_is_told_with_its_cause(output, gist):
    assert Death("w", Exit(1, output)).cause == f"exited with status 1 ({gist})"


def test_an_exception_that_only_announces_its_cause():
    failure = Failure("UnknownError: Graph execution error:", "", GRAPH_ERROR, fatal=False)
    assert Death("w", Exit(1), failure).cause == f"raised {failure.message} KeyError: 'cause'"


@pytest.mark.parametrize(
    ("module", "make"),
    [
        (linux, lambda: linux.Segment(1)),
        (abortable, lambda: abortable.AbortableWork(lambda: None)),
        (engine, engine._Alarm),
    ],
)
def test_a_descriptor_is_closed_without_its_modules_names(monkeypatch, module, make):
    """As when the interpreter exits."""
    owner = make()
    fd = owner.name.fd if module is linux else owner._wakeup
    if module is abortable:
        owner.result(wait_at_most(None))
    monkeypatch.setattr(module, "os", None)
    del owner
    wait_until(lambda: not os.path.lexists(f"/proc/self/fd/{fd}"), "it to be closed")


def test_horovodrun_marks_each_line_with_its_rank(lab):
    script = lab.script(f"{START}print('out', hvd.size()); print('err', file=sys.stderr)")
    result = shoal("horovodrun", "-np", 2, "--autotune", "--cache-cap", 9, "--output-f=by", *script)
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:out 2", "[1]<stdout>:out 2"]
    assert "\n[1]<stderr>:err\n" in result.stderr
    assert "--autotune, --cache-capacity: no effect" in result.stderr
    assert (lab.folder / "by/rank.1/stderr").read_text() == "err\n"


def test_horovod_is_importable_only_under_a_launcher(lab):
    alias = "import horovod.torch.elastic as a, shoal.horovod.torch.elastic as b; assert a is b\n"
    script = lab.script(f"{alias}import horovod.mxnet")
    assert "does not run MXNet" in shoal("exec", *script).stderr
    with pytest.raises(ModuleNotFoundError):
        __import__("horovod")


def test_ddlrun_runs_a_program_that_asks_for_the_ddl_backend(lab, monkeypatch):
    monkeypatch.delenv("SHOAL_TEMPLATE")  # The backend is installed as torch is imported.
    script = lab.script(
        "import torch.distributed as dist, os\ndist.init_process_group('ddl')\n"
        "print(dist.get_rank(), os.environ['OMPI_COMM_WORLD_SIZE'], os.environ['A'], flush=True)\n"
        "dist.barrier(); os._exit(0)"
    )
    result = shoal("ddlrun", "-accelerators", 2, "--mpiarg", "-x A=b", "-mode", "b:2x1", *script)
    assert sorted(result.stdout.splitlines()) == ["0 2 b", "1 2 b"], result.stderr


def start(lab, plan, env=None, **options):
    return lab.start(ELASTIC, env={"PLAN": json.dumps(plan), **(env or {})}, **options)


def steps_of(trial, worker=0):
    return [entry["step"] for entry in trial.trace("step", worker=worker)]


def test_resizes_keep_the_survivors_and_repeat_nothing(lab, calm_elastic):
    trial = start(lab, {3: 3, 6: 1, 9: 2}, workers=2)
    assert (trial.result(), trial.sizes()) == (calm_elastic, [2, 3, 1, 2])
    assert (steps_of(trial), len(trial.pids(0))) == (list(range(1, 13)), 1)
    assert "Traceback" not in trial.log()


def test_a_removed_worker_exits_with_0(lab, whole_exits):
    script = lab.script(
        "import os, torch\n"
        "if child := os.fork(): print('status', os.waitpid(child, 0)[1])\n"
        "else: import horovod_elastic"
    )
    trial = lab.start(script, env={"PLAN": '{"3": 1}'}, workers=2)
    trial.wait()
    assert "[worker-1] status 0" in trial.log()


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP", "hang"])
def test_a_failure_goes_back_to_the_last_commit(lab, calm_elastic, fault):
    env = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "3" if fault == "hang" else "0"}
    liveness = 5.0 if fault == "SIGSTOP" else 60.0
    trial = start(lab, {6: fault}, env, workers=2, liveness_timeout=liveness)
    assert trial.result() == calm_elastic
    assert (steps_of(trial), len(trial.pids(0))) == ([*range(1, 6), *range(5, 13)], 1)


def test_a_replacement_hears_that_it_has_another_rank_than_was_forecast(lab, calm_elastic):
    trial = start(lab, {3: "lose rank 1", 7: 3}, workers=3)
    assert (trial.result(), len(trial.pids(1))) == (calm_elastic, 2)


def test_a_signalled_worker_leaves_at_a_commit(lab, calm_elastic):
    trial = start(lab, {3: "SIGTERM", 8: 1}, workers=2)
    assert (trial.result(), steps_of(trial)) == (calm_elastic, list(range(1, 13)))
    assert "worker-1 left on a signal" in trial.events()


def test_below_its_minimum_a_job_waits_out_the_cool_down(lab, calm_elastic):
    trial = start(
        lab, {5: "SIGKILL"}, workers=2, min_workers=2, conventions=Conventions(cool_down=(1, 4))
    )
    assert (trial.result(), trial.sizes()) == (calm_elastic, [2])
    assert "replacing it in 1 s" in trial.events()


def test_a_job_that_has_lost_its_state_does_not_train_from_nothing(lab):
    status = start(lab, {5: "SIGKILL"}).wait(State.FAILED)
    assert (
        status.message == "no process that held the state is left: worker-0 was killed by SIGKILL"
    )


def test_a_suspended_job_goes_on_from_its_last_commit(lab, calm_elastic):
    trial = start(lab, {5: "suspend"}, workers=2)
    trial.wait(State.SUSPENDED)
    trial.job.resume(3)
    assert (trial.result(), steps_of(trial)) == (calm_elastic, list(range(1, 13)))
    assert trial.sizes() == [2, 3]


def test_a_commit_that_training_has_passed_is_loaded_only_by_choice(lab, calm_elastic):
    trial = start(lab, {5: "suspend", 9: "SIGKILL"}, max_restarts=0)
    trial.wait(State.SUSPENDED)
    for cause in ("SIGKILL", "has trained on since it wrote"):
        trial.job.resume()
        assert cause in trial.wait(State.FAILED).message
    (trial.job.folder.output / "horovod-commit-3.pt.passed").unlink()
    trial.job.resume()
    assert trial.result() == calm_elastic
    assert not list(trial.job.folder.output.glob("horovod-*"))


def test_a_commit_is_not_loaded_into_another_function(lab):
    text = (PROGRAMS / "horovod_elastic.py").read_text()
    trial = lab.start(lab.script(text), env={"PLAN": '{"5": "suspend"}'}, max_restarts=0)
    trial.wait(State.SUSPENDED)
    lab.script(text.replace("train(", "warm_up("))
    trial.job.resume()
    assert (
        "stopped in train, and the script now begins with warm_up"
        in trial.wait(State.FAILED).message
    )


def test_the_last_commit_is_held_until_it_can_be_written(lab, calm_elastic):
    (obstacle := lab.folder / "out/horovod-commit-3.pt.new").mkdir(parents=True)
    trial = start(lab, {5: "suspend"}, output_dir=str(obstacle.parent))
    trial.wait_for_event("cannot stop until its last commit is written")
    obstacle.rmdir()
    trial.wait(State.SUSPENDED)
    trial.job.resume()
    assert (trial.result(), steps_of(trial)) == (calm_elastic, list(range(1, 13)))


def test_a_suspension_whose_leader_dies_is_a_failure(lab):
    (obstacle := lab.folder / "out/horovod-commit-3.pt.new").mkdir(parents=True)
    trial = start(lab, {5: "suspend"}, output_dir=str(obstacle.parent))
    trial.wait_for_event("cannot stop until its last commit is written")
    os.kill(trial.pids(0).pop(), signal.SIGKILL)
    assert "its state is lost" in trial.wait(State.FAILED).message


def test_a_state_that_cannot_be_written_is_not_suspended(lab):
    script = f"""{START}
class Own(hvd.elastic.State):
    save = restore = sync = lambda self: None

@hvd.elastic.run
def train(state):
    while True:
        state.commit()
        time.sleep(0.01)

train(Own())
"""
    trial = lab.start(lab.script(script))
    trial.wait_for(lambda: trial.status().step)
    refusal = shoal("suspend", trial.name)
    assert (refusal.returncode, "keep its values in a TorchState" in refusal.stderr) == (1, True)
    os.kill(trial.status().instances[0].pid, signal.SIGTERM)
    assert "its state is lost" in trial.wait(State.FAILED).message


def test_the_reset_limit(lab):
    trial = start(lab, {5: "SIGKILL"}, {"HOROVOD_RESET_LIMIT": "0"}, workers=2)
    assert "more than --reset-limit 0" in trial.wait(State.FAILED).message


def test_horovodrun_gives_up_in_the_words_of_its_own_flag(lab):
    trial = lab.start(["false"], max_restarts=1, conventions=Conventions(tool="horovodrun"))
    assert "without progress (--reset-limit)" in trial.wait(State.FAILED).message


def test_a_job_that_lacks_the_slots_to_start_gives_up(lab):
    trial = lab.start(["true"], conventions=Conventions(workers_to_start=2, wait_limit=1))
    assert "of the 2 workers that it needs for 1 s" in trial.wait(State.FAILED).message


@pytest.fixture
def calm_elastic(calm):
    return calm(ELASTIC)["hash"]

"""Programs on plain torch.distributed are restarted on a change, as under torchrun."""

import json
import os
import signal

from shoal.job.status import State
from tests.harness import python, shoal, wait_until


def starts(trial):
    """Rank, size, local rank and restart count of each start."""
    return [json.loads(line.text) for line in trial.job.log().read() if line.stream == "out"]


def test_resizes_and_a_kill(lab):
    trial = lab.start(python("plain_ddp.py"), workers=1, procs=2)
    seen = 0

    def expect(size, restarts):
        nonlocal seen
        trial.wait_for(lambda: len(starts(trial)) >= seen + size, f"{size} ranks")
        assert sorted(starts(trial)[seen:]) == [[r, size, r % 2, restarts] for r in range(size)]
        seen += size

    expect(2, restarts=0)
    trial.job.scale(2, relative=False, timeout=60)
    expect(4, restarts=0)
    os.kill(trial.status().instances[1].pid, signal.SIGKILL)
    expect(4, restarts=1)
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    trial.wait_for_event("a new one took over")
    os.kill(trial.wait_for(lambda: trial.status().instances[1].pid), signal.SIGTERM)
    trial.wait_for(lambda: len(starts(trial)) == seen + 2)
    (lab.folder / "stop").touch()
    assert trial.wait().workers == 1


def test_every_restart_after_a_failure_counts(lab):
    script = 'echo "$RANK"; [ "$RANK" = 1 ] && exit 5; exec sleep 1000'
    trial = lab.start(["sh", "-c", script], workers=3, max_restarts=2)
    status = trial.wait(State.FAILED)
    assert (status.exit_code, starts(trial).count(1)) == (5, 3)
    assert "worker-1 exited with status 5" in status.message


def test_the_rest_of_a_shell_line_is_not_run_after_a_stop(lab):
    shoal("submit", "--name", "line", "sh -c 'touch started; sleep 1000'; touch published")
    wait_until((lab.folder / "started").exists)
    assert shoal("suspend", "line").returncode == 0
    assert not (lab.folder / "published").exists()

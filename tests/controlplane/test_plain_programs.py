"""Programs on plain torch.distributed are restarted on a change, as under torchrun."""

import json
import os
import signal

from shoal.common.job.status import State
from tests.harness import python, shoal, wait_until

SHOW_SIZE = ["sh", "-c", "echo $WORLD_SIZE; exec sleep 1000"]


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
    expect(4, restarts=0)  # Nobody asked for a smaller size, so the worker is replaced.
    trial.job.scale(1, relative=False, timeout=60)
    expect(2, restarts=0)
    (lab.folder / "stop").touch()
    assert trial.wait().workers == 1


def sizes(trial):
    return [int(line.text) for line in trial.job.log().read() if line.stream == "out"]


def test_a_range_lets_a_program_go_on_without_a_worker(lab):
    trial = lab.start(SHOW_SIZE, workers=2, has_range=True)
    trial.wait_for(lambda: sizes(trial) == [2, 2])
    os.kill(trial.status().instances[1].pid, signal.SIGTERM)
    trial.wait_for(lambda: sizes(trial) == [2, 2, 1])


def test_a_program_keeps_its_share_of_the_pool_and_its_size_on_resuming(lab):
    (lab.folder / "home").mkdir()
    (lab.folder / "home/config.yaml").write_text("slots: 3")
    other = lab.start(SHOW_SIZE)
    other.wait_for(lambda: sizes(other))
    trial = lab.start(SHOW_SIZE, workers=3, max_workers=3, is_dynamic=True)
    trial.wait_for(lambda: sizes(trial) == [2, 2])
    other.job.delete()
    assert shoal("suspend", trial.name).returncode == shoal("resume", trial.name).returncode == 0
    trial.wait_for(lambda: len(sizes(trial)) >= 4)
    assert (sizes(trial), trial.status().workers) == ([2] * 4, 2)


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

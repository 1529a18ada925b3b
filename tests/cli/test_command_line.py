"""The commands, as a user types them."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from shoal.backends.local import TEMPLATE_VARIABLE
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import Abort
from shoal.common.job.status import State
from tests.acts import gate, kill
from tests.harness import python, shoal, wait_until

pytestmark = pytest.mark.usefixtures("whole_exits")

ENDLESS = python("classifier.py", "--epochs", 1_000_000)


def get(name):
    return json.loads(shoal("get", name, "-o", "json").stdout)


def check_refusal(result, cause):
    assert result.returncode == 2
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_walk_through(lab):
    options = ["--name=walk", "--workers=2", "--min-workers=1", "--max-workers=3", "--image=any"]
    submitted = shoal("submit", *options, " ".join(ENDLESS))
    assert "Job walk has been submitted" in submitted.stdout
    assert "--image: ignored" in submitted.stderr
    # The list shows what the coordinator last stored, which `get` may be ahead of.
    wait_until(lambda: re.search(r"^walk +RUNNING +2 +\d+/4000000 ", shoal("list").stdout, re.M))
    wait_until(lambda: get("walk")["samples_per_second"])

    assert shoal("scaleout", "etjob", "--name=walk", "--count=1", "--timeout=1m").returncode == 0
    status = get("walk")
    assert (status["status"], status["world_size"]) == ("RUNNING", 3)
    assert [(i["name"], i["role"], i["status"], i["node"]) for i in status["instances"]] == [
        ("walk-launcher", "launcher", "RUNNING", socket.gethostname()),
        *((f"walk-worker-{i}", "worker", "RUNNING", socket.gethostname()) for i in range(3)),
    ]
    check_refusal(shoal("scaleout", "--name", "walk"), "a size of 4 is above --max-workers 3")
    check_refusal(shoal("scalein", "--name", "walk", "--count", 3), "below --min-workers 1")
    check_refusal(shoal("submit", "--name", "walk", "--", "true"), "'walk' exists already")
    check_refusal(shoal("resume", "walk"), "only a suspended or failed job")

    assert shoal("scalein", "etjob", "--name=walk").returncode == 0
    assert len(get("walk")["instances"]) == 3
    assert shoal("scale", "walk", "--workers", 1).stdout == "Job walk now has 1 worker.\n"
    shown = shoal("get", "walk").stdout
    assert re.search(r"worker-2 joined: 3 replicas from step \d+, after a pause of ", shown)
    assert "worker-1 was removed: 1 replica" in shown
    assert yaml.safe_load(shoal("list", "-o", "yaml").stdout)[0]["world_size"] == 1

    assert "suspended at step" in shoal("suspend", "walk").stdout
    check_refusal(shoal("scale", "walk", "--workers", 2), "is SUSPENDED")
    assert shoal("delete", "walk").returncode == 0
    assert "walk" not in shoal("list").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["submit", "--name", "My_Job", "--", "true"], "not a DNS label"),
        (["submit", "--min-workers", 3, "--max-workers", 2, "--", "true"], "above --max-workers 2"),
        (["submit", "--workers", 0, "--", "true"], "below --min-workers"),
        (["submit", "--workers", "many", "--", "true"], "'--workers'"),
        (["submit", "--", "no-such-command"], "command not found: 'no-such-command'"),
        (["submit", "--", sys.executable, "typo.py"], "no script 'typo.py'"),
        (["submit", "--working-dir", "nowhere", "--", "true"], "does not exist"),
        (["submit", "--env", "NAME", "--", "true"], "NAME=VALUE"),
        (["submit", "--output-dir", "nope://x", "--", "true"], "cannot open nope://x"),
        (["submit", "--gpus", 2, "-e", "CUDA_VISIBLE_DEVICES=0", "--", "true"], "shows 1"),
        (["submit", "--wokers", 2, "--", "true"], "--workers"),
        (["run"], "no command given"),
        (["get", "nobody"], "no job named 'nobody'"),
        (["delete", "../jobs"], "not a DNS label"),
        (["scaleout", "--name", "nobody", "--count", 0], "--count"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(lab, arguments, cause):
    check_refusal(shoal(*arguments), cause)
    assert shoal("list", "-o", "json").stdout.strip() == "[]"


def test_run_passes_on_environment_folder_text_and_status(lab):
    (lab.folder / "sub").mkdir()
    odd = "a b'\"$(touch oops)\\é"
    script = 'echo "$A" "$B" "$1" "$(pwd)"; exit 9'
    options = ["--name", "odd", "--max-restarts", 0, "--working-dir", "sub", "-e", "B=x=y"]
    result = shoal(
        "run", *options, "--", "bash", "-c", script, "-", odd, env=os.environ | {"A": "1"}
    )
    assert (result.returncode, result.stdout) == (9, f"1 x=y {odd} {lab.folder}/sub\n")
    assert "\x1b" not in result.stderr
    assert get("odd")["status"] == "FAILED"
    assert shoal("wait", "odd").returncode == 9
    check_refusal(shoal("scaleout", "--name", "odd"), "is FAILED")


def test_logs(lab):
    shoal("submit", "--name", "talk", "--workers", 2, r"seq 3; printf '50%%\r100%% \377'")
    followed = shoal("logs", "talk", "-f").stdout.splitlines()
    assert (len(followed), followed[-1]) == (9, "[launcher] job talk succeeded")
    assert shoal("logs", "talk", "--tail", 2).stdout.splitlines() == followed[-2:]
    assert shoal("logs", "talk", "-i", "talk-worker-1", "-t", 2).stdout == "3\n100% \ufffd\n"
    check_refusal(shoal("logs", "talk", "-i", 7), "no instance '7'")


def test_each_replica_gets_its_own_gpu(lab):
    options = ["--workers", 2, "--gpus", 2, "-e", "CUDA_VISIBLE_DEVICES=4,5,7,GPU-a,9"]
    result = shoal("run", *options, "echo $CUDA_VISIBLE_DEVICES")
    assert sorted(result.stdout.split()) == ["4", "5", "7", "GPU-a"]


def test_ctrl_c_on_a_terminal_suspends_with_a_checkpoint(lab):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "shoal", "run", "--name", "tty", "--workers=2", "--", *ENDLESS]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    run = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env)
    screen = b""
    while not re.search(rb"\x1b.*step \d+/4000000, 2 replicas, loss .* samples/s", screen):
        screen += os.read(ours, 4096)
    run.send_signal(signal.SIGINT)
    while b"shoal resume tty" not in screen:
        screen += os.read(ours, 4096)
    assert run.wait() == 130
    status = get("tty")
    assert status["status"] == "SUSPENDED"
    assert list(Path(status["output_dir"]).glob(f"checkpoints/step-{status['step']:08d}-*"))
    assert not lab.processes()


@pytest.mark.parametrize("ending", ["success", "delete", "delete with a frozen coordinator"])
def test_nothing_is_left_behind(lab, real_starts, monkeypatch, ending):
    if ending == "success":
        monkeypatch.delenv(TEMPLATE_VARIABLE)  # The job starts its own, as it does for users.
    command = lab.script(
        "import torch, classifier, subprocess\n"
        "subprocess.Popen(['sleep', '1000'], start_new_session=True)\n"
        "classifier.main()\n"
    )
    acts = [kill(2, 1, whom="agent"), gate("seen", step=9, rank=0)]
    trial = lab.start([*command, "--loaders", "1"], acts, workers=2)
    trial.wait_for_act("gate")
    sockets = [c for p in lab.processes() if p.is_running() for c in listening(p)]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    if ending == "success":
        trial.open_gate("seen")
        trial.wait()
    else:
        if "frozen" in ending:
            os.kill(trial.status().instances[0].pid, signal.SIGSTOP)
        assert shoal("delete", trial.name).returncode == 0
    # Ports and shared memory belong to processes, and go with them.
    assert not lab.processes()
    assert not [path for path in Path("/dev/shm").iterdir() if "shoal" in path.name]


def listening(process):
    try:
        return [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    except psutil.Error:
        return []


def test_without_the_token_nothing_is_heard(lab):
    trial = lab.start(python("classifier.py"), [gate("seen", step=2, rank=0)], workers=2)
    trial.wait_for_act("gate")
    addresses = [tuple(c.laddr) for process in lab.processes() for c in listening(process)]
    assert len(addresses) == 3
    for address in addresses:
        with pytest.raises(ConnectionError):
            Connection.dial(address, "not the token", wait_at_most(30)).send(Abort("by a stranger"))
    token = trial.job.folder.read_record().token
    for garbage in (b"\xff" * 64, (5).to_bytes(8) + b"hello"):
        connection = Connection.dial(
            trial.job.folder.read_term().addresses[0], token, wait_at_most(30)
        )
        connection.write(garbage)
        with pytest.raises(ConnectionError):
            connection.receive(object)
    assert trial.job.folder.path.stat().st_mode & 0o077 == 0
    trial.open_gate("seen")
    trial.wait(State.SUCCEEDED)


@pytest.mark.parametrize(
    ("command", "unwanted"), [("", ["torch"]), ("list", ["asyncio", "ssl", "yaml", "fsspec"])]
)
def test_a_command_imports_no_more_than_it_needs(command, unwanted):
    words = sys.executable, "-X", "importtime", "-m", "shoal", *command.split(), "--help"
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported and not imported.intersection(unwanted)


def test_a_warm_start_looks_like_a_cold_one(lab, real_starts):
    command = lab.script(
        "import atexit, signal, sys, torch\n"
        "unclosed = open(sys.argv[1], 'w'); unclosed.write('flushed')\n"
        "atexit.register(print, __name__, __file__, sys.argv[2:], sys.path[0], sys.stdin.read())\n"
        "print([signal.getsignal(number) for number in (2, 13, 15, 17)])\n"
        "print(torch.initial_seed(), file=sys.stderr)\n"
    )
    warm = shoal("run", "--workers", 2, "--", *command, "warm", "-x")
    cold = shoal("run", "-e", "SHOAL_WARM_START=0", "--", *command, "cold", "-x")
    assert set(warm.stdout.splitlines()) == set(cold.stdout.splitlines())
    assert len(set(re.findall(r"\] (\d+)", warm.stderr))) == 2
    assert (lab.folder / "warm").read_text() == "flushed"

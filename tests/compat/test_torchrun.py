"""`shoal torchrun` on this machine, with nodes that meet on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from shoal.client.folder_job import FolderJob
from shoal.common.job import aliases
from shoal.common.job.store import JobFolder
from tests.acts import expect_size, gate, kill
from tests.harness import PATIENCE, Trial, python, shoal, wait_until

# One write for each line, since the real torchrun's ranks share a pipe.
SHOW_ENV = (
    "import json, os, sys\n"
    "sys.stdout.write(json.dumps({**os.environ, 'argv': sys.argv[1:]}) + '\\n')"
)
UNTIL_STOP = "echo $RANK/$WORLD_SIZE; until [ -e stop ]; do sleep 0.05; done"


@pytest.fixture
def node(lab):
    started = []

    def start(*arguments, **env):
        log = lab.folder / f"node-{len(started)}.log"
        command = [sys.executable, "-m", "shoal", "torchrun", "--liveness-timeout=60", *arguments]
        with log.open("w") as file:
            process = subprocess.Popen(command, env=os.environ | env, stdout=file, stderr=file)
        started.append(process)
        process.output = log.read_text
        process.says = lambda text: wait_until(lambda: text in log.read_text(), repr(text))
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def port():
    """Bound and not listening, so that only a server that asks for it by number gets it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def elastic(port, nodes):
    endpoint = f"--rdzv-endpoint=127.0.0.1:{port}"
    return f"--nnodes={nodes}", "--rdzv-backend=c10d", endpoint, "--rdzv-conf=last_call_timeout=0"


def environments(text):
    found = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return sorted(found, key=lambda env: env["RANK"])


def test_the_environment_is_that_of_the_real_torchrun(lab, port):
    script = lab.script(SHOW_ENV)[1]
    flags = "--nproc_per_node", "2", f"--master-port={port}", "--role=trainer", script, "--", "-m"
    real = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", *flags]
    theirs = environments(subprocess.run(real, capture_output=True, text=True).stdout)
    ours = environments(shoal("torchrun", *flags).stdout)
    assert len(theirs) == 2
    for their, our in zip(theirs, ours, strict=True):
        their |= aliases.replica_path(their)
        differing = {name for name in their if their[name] != our.get(name)}
        assert differing <= {
            *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID"),
            *("TORCHELASTIC_SIGNALS_TO_HANDLE", "PWD"),
        }


def test_static_nodes_keep_their_ranks_in_any_start_order(lab, node, port):
    script = lab.script(SHOW_ENV)[1]
    pet = {"PET_NNODES": "2", "PET_MASTER_PORT": str(port)}
    second = node("--node_rank=1", "--legacy", script, "x", **pet)
    second.says(f"waiting, since the coordinator at 127.0.0.1:{port} is not there")
    first = node("--node-rank=0", "--nproc-per-node=2", script, **pet)
    assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    keys = "RANK", "WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE", "argv"
    assert [
        [env[key] for key in keys] for env in environments(first.output() + second.output())
    ] == [
        ["0", "3", "0", "2", []],
        ["1", "3", "0", "2", []],
        ["2", "3", "1", "1", ["--local-rank=0", "x"]],
    ]


def test_output_is_redirected_teed_and_filtered(lab):
    flags = "--nproc-per-node=3", "--tee=0:1,2:1", "-r", "1:3", "--local-ranks-filter=0,1"
    program = "--no-python", "sh", "-c", "echo out$RANK; echo err$RANK >&2"
    result = shoal("torchrun", *flags, "--log-dir=logs", "--duplicate-stdout-filters=t0", *program)
    assert result.stdout == "[default0]:out0\n"
    assert [line for line in result.stderr.splitlines() if "shoal:" not in line] == ["err0"]
    (attempt,) = lab.folder.glob("logs/*/attempt_0")
    assert {
        str(path.relative_to(attempt)): path.read_text() for path in attempt.rglob("*.log")
    } == {
        "0/stdout.log": "out0\n",
        "1/stdout.log": "out1\n",
        "1/stderr.log": "err1\n",
        "2/stdout.log": "out2\n",
        "filtered_stdout.log": "[default0]:out0\n",
    }


@pytest.mark.parametrize("is_a_flag", [True, False])
def test_the_prefix_of_teed_lines_follows_a_template(lab, monkeypatch, is_a_flag):
    template = "${hostname} ${role_name} ${rank}/${local_rank} $other: "
    monkeypatch.setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "x" if is_a_flag else template)
    flags = ["--nproc-per-node=2", "--tee=1", *["--log-line-prefix-template", template] * is_a_flag]
    result = shoal("torchrun", *flags, "--no-python", "echo", "hello")
    assert sorted(result.stdout.splitlines()) == [
        f"{socket.gethostname()} default {rank}/{rank} $other: hello" for rank in (0, 1)
    ]


def test_a_failure_is_final_by_default_and_gives_its_status(lab):
    result = shoal("torchrun", "--standalone", "--no-python", "sh", "-c", "echo try; exit 7")
    assert (result.returncode, result.stdout) == (7, "try\n")
    assert result.stderr.count(" failed") == 1


def test_a_node_leaves_and_returns_and_a_spare_waits(lab, node, port):
    arguments = *elastic(port, "1:2"), "--no-python", "sh", "-c", UNTIL_STOP
    first = node(*arguments)
    first.says("0/1")
    second = node(*arguments)
    second.says("1/2")
    spare = node(*arguments)
    spare.says("waiting for a place")
    first.terminate()
    assert first.wait(PATIENCE) == 75
    spare.says("/2")
    late = node(*arguments)
    late.says("waiting for a place")
    (lab.folder / "stop").touch()
    assert [process.wait(PATIENCE) for process in (second, spare, late)] == [0, 0, 0]


def test_without_the_secret_no_node_joins(lab, node, port):
    arguments = *elastic(port, "1:2"), "--no-python", "sh", "-c", UNTIL_STOP
    first = node(*arguments)
    first.says("0/1")
    stranger = node(*arguments, SHOAL_HOME=str(lab.folder / "elsewhere"))
    assert stranger.wait(PATIENCE) == 1
    assert "its secret differs" in stranger.output()
    assert (lab.folder / "home/secret").stat().st_mode & 0o077 == 0
    (job,) = JobFolder.all()
    assert "on another node" in shoal("scaleout", "--name", job.name).stderr
    assert shoal("delete", job.name).returncode == 0
    assert (first.wait(PATIENCE), first.output().count("0/")) == (1, 1)


def test_too_few_nodes_give_up_at_the_join_timeout(lab, port):
    flags = *elastic(port, "2"), "--rdzv-conf=join_timeout=4", "--no-python", "true"
    result = shoal("torchrun", *flags)
    assert (result.returncode, "only 1 of 2 nodes joined" in result.stderr) == (1, True)


def test_a_program_on_the_loop_is_resized_in_place(lab, node, port, calm):
    os.mkfifo(lab.folder / "gate-takeover")
    acts = [expect_size(2, 2), gate("takeover", step=4, rank=0), kill(6, 0), expect_size(9, 2)]
    env = {"ACTS": json.dumps(acts), "SCRATCH": str(lab.folder)}
    arguments = *elastic(port, "1:2"), python("classifier.py")[1]
    first = node(*arguments, **env)
    first.says("training with 1 replica")
    second = node(*arguments, **env)
    trial = Trial(FolderJob(next(JobFolder.all())), lab.folder)
    trial.wait_for_act("gate")
    os.kill(trial.status().instances[0].pid, signal.SIGKILL)
    second.says("a new one took over")
    trial.open_gate("takeover")
    assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    assert trial.result() == calm(python("classifier.py"))["hash"]
    assert (trial.sizes(), len(trial.pids(1))) == ([1, 2, 1, 2], 1)


def test_a_node_with_other_bounds_is_refused(lab, node, port):
    first = node("--nnodes=2", f"--master-port={port}", "--no-python", "true")
    first.says("this node is worker-0")
    flags = "--nnodes=3", "--node-rank=2", f"--master-port={port}", "--no-python", "true"
    result = shoal("torchrun", *flags)
    assert (result.returncode, "--nnodes 3:3, and the job 2:2" in result.stderr) == (2, True)


def test_a_port_that_another_program_holds_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = *elastic(other.getsockname()[1], "2"), "--rdzv-conf=join_timeout=1"
        assert (
            "another program holds port" in shoal("torchrun", *flags, "--no-python", "true").stderr
        )

"""A job on one machine is closed to other hosts, and its secrets to other users."""

import json
import os
import stat
import sys

import psutil
import pytest

from tests.acts import gate
from tests.harness import python, shoal, wait_until


def listening(processes):
    connections = (c for process in processes for c in process.net_connections("tcp"))
    return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}


FORMS_A_GROUP = """
import pathlib, signal, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
pathlib.Path("formed").touch()
signal.pause()
"""


@pytest.mark.parametrize("start", ["warm", "cold"])
def test_a_plain_programs_store_is_on_loopback(lab, start):
    command = lab.script(FORMS_A_GROUP)
    trial = lab.start(command if start == "warm" else ["env", *command], procs=2)
    trial.wait_for((lab.folder / "formed").exists)
    assert listening(lab.processes()) == {"127.0.0.1"}


def test_the_users_own_sitecustomize_still_runs(lab):
    (lab.folder / "sitecustomize.py").write_text("mark = 'mine'")
    command = ["env", sys.executable, "-c", "import sitecustomize; print(sitecustomize.mark)"]
    trial = lab.start(command, env={"PYTHONPATH": str(lab.folder)})
    trial.wait()
    assert "[worker-0] mine" in trial.log()


def test_a_job_on_shoals_loop_shows_nothing(lab, real_starts):
    env, mask = {"SHOAL_TRANSPORT": "gloo", "HF_TOKEN": "hf_secret"}, os.umask(0)
    try:
        trial = lab.start(python("classifier.py"), [gate("look", step=3)], env, workers=2)
    finally:
        os.umask(mask)
    trial.wait_for_act("gate")
    wait_until(lambda: trial.status().world_size == 2)
    processes, secrets = lab.processes(), ("hf_secret", trial.job.folder.read_record().token)
    assert listening(processes) == {"127.0.0.1"}
    assert not [p for p in processes if any(s in " ".join(p.cmdline()) for s in secrets)]
    home = lab.folder / "home"
    for path in home.rglob("*"):
        way = [path, *(parent for parent in path.parents if parent.is_relative_to(home))]
        if path.is_file() and all(p.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for p in way):
            assert not any(secret.encode() in path.read_bytes() for secret in secrets), path


READS_THE_STORE = """
import os, shoal, torch.distributed as dist
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
run = shoal.join()
entries = [store.get(key) for key in store.list_keys() if "shoal/" in key]
assert entries and not any(run._manager._peer_listener.token.encode() in entry for entry in entries)
run.evaluate([1.0, 2.0], lambda batch: {"mean": batch.mean()}, batch_size=1)
"""


def test_the_real_torchruns_store_holds_no_token(lab, warm_python):
    script = lab.script(READS_THE_STORE)[1]
    torchrun = lab.script("import torch.distributed.run as run; run.main()", "torchrun.py")
    flags = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    forking = "--start-method=fork", "--run-path"
    (result,) = warm_python.run([*torchrun, *flags, "--local-addr=127.0.0.1", *forking, script])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("place", ["--on=local", "--on=slurm"])
def test_a_dry_run_prints_no_secret(lab, place):
    job = {"apiVersion": "shoal.dev/v1", "kind": "ElasticJob", "metadata": {"name": "job"}}
    job["spec"] = {"command": ["true"], "env": {"HF_TOKEN": "hf_secret"}}
    for result in (
        shoal("submit", "--dry-run", place, "-e", "HF_TOKEN=hf_secret", "true"),
        shoal("apply", "--dry-run", place, "-f", "-", input=json.dumps(job)),
    ):
        assert (result.returncode, "hf_secret" in result.stdout + result.stderr) == (0, False)
        assert ("HF_TOKEN" in result.stdout) == (place == "--on=local")

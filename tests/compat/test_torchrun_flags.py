import shlex
import sys

import pytest

from shoal.compat.torchrun import flags
from shoal.compat.torchrun.translate import translate
from shoal.errors import UsageError

ENDPOINT = "--rdzv-endpoint=127.0.0.1"


def read(line, **env):
    return translate(flags.parse(shlex.split(line), env))


def test_every_flag_of_the_real_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    values = {"signals_to_handle": "SIGTERM", "rdzv_conf": "a=1", "rdzv_backend": "c10d"}
    for action in get_args_parser()._actions:
        for spelling in action.option_strings * (action.dest not in ("help", "print_completion")):
            value = [] if action.nargs == 0 else [values.get(action.dest, "1")]
            parsed = flags.parse([spelling, *value, "train.py"], {})
            assert getattr(parsed, action.dest) != getattr(flags.parse(["x"], {}), action.dest) or (
                action.dest in ("nnodes", "nproc_per_node")
            )
            assert parsed.command == ["train.py"]


@pytest.mark.parametrize(
    ("line", "sizes", "endpoint", "rank"),
    [
        ("a.py", (1, 1, 1), ("127.0.0.1", 0), -1),
        ("--standalone --nnodes=1:4 --nproc 8 a.py", (1, 1, 8), ("127.0.0.1", 0), -1),
        ("--nnodes 3 --node_rank 2 --master_addr gpu-7 a.py", (3, 3, 1), ("gpu-7", 29500), 2),
        ("--nnodes 2 --rdzv_endpoint=gpu-7:5 a.py", (2, 2, 1), ("gpu-7", 5), 0),
        (f"--nnodes=1:4 --rdzv-backend c10d {ENDPOINT} a.py", (1, 4, 1), ("127.0.0.1", 29400), -1),
        (f"--nnodes=2 --rdzv-backend etcd-v2 {ENDPOINT} a.py", (2, 2, 1), ("127.0.0.1", 2379), -1),
    ],
)
def test_the_shape_of_the_job(line, sizes, endpoint, rank):
    job = read(line)
    assert (job.spec.min_workers, job.spec.max_workers, job.spec.procs) == sizes
    assert (job.spec.rendezvous.endpoint, job.node_rank, job.notes) == (endpoint, rank, [])


def test_what_follows_the_script_is_its_own():
    expected = (sys.executable, "-u", "-m", "pkg.train", "--nnodes=9", "--", "-h")
    assert read("-m -- pkg.train --nnodes=9 -- -h").spec.command == expected


def test_a_flag_outranks_its_variable():
    assert read("a.py", PET_NPROC_PER_NODE="3", PET_NO_PYTHON="1").spec.command == ("a.py",)
    assert read("--nproc-per-node=2 a.py", PET_NPROC_PER_NODE="3").spec.procs == 2


@pytest.mark.parametrize(
    "idle",
    [
        *(f"--{flag} x" for flag in flags.IDLE_FLAGS),
        *("--node-rank 1", "--master-addr h", "--master-port 5", "--rdzv-conf read_timeout=5"),
    ],
)
def test_no_flag_is_dropped_silently(idle):
    (note,) = read(f"--nnodes=2 --rdzv-backend=c10d {ENDPOINT} {idle} a.py").notes
    assert note.startswith(idle.split()[0])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--nnodes=3:2 a.py", "MIN must be from 1 to MAX"),
        ("--nnodes=two a.py", "not N or MIN:MAX"),
        ("--nnodes=2 --node-rank=2 a.py", "outside a job"),
        ("--nnodes=2 --standalone a.py", "--standalone is one node"),
        ("--nnodes=2 --rdzv-endpoint=:29400 a.py", "not HOST or HOST:PORT"),
        ("--nnodes=2 --rdzv-endpoint=h:99999 a.py", "not HOST or HOST:PORT"),
        ("--nnodes=2 --rdzv-endpoint=fd00::1:5 a.py", "needs brackets"),
        ("--nnodes=2 --rdzv-endpoint=[fe80::1]:5 a.py", "is not HOST or HOST:PORT"),
        ("--nproc-per-node=0 a.py", "must be from 1"),
        ("--nproc-per-node=xpu a.py", "not a number, auto"),
        ("--rdzv-backend=zookeeper a.py", "is none of"),
        ("--rdzv-conf=join_timeout=soon a.py", "not a number"),
        ("--tee=4 a.py", "not 0 to 3"),
        ("--signals-to-handle=SIGKILL a.py", "not a signal that can be handled"),
        ("--print-completion zsh", "Shoal has its own"),
        ("--no-such-flag a.py", "--no-such-flag"),
        ("--nnodes=1", "required: SCRIPT"),
    ],
)
def test_bad_usage_is_named(line, cause):
    with pytest.raises(UsageError, match=cause):
        read(line)

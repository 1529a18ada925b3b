"""The command lines of horovodrun and ddlrun, on their own and within an etjob."""

import shlex
import socket
from pathlib import Path

import pytest

from shoal.client.request import etjob
from shoal.common.control.messages import AgentConfig, Placement
from shoal.common.job.spec import JobSpec
from shoal.common.linux import SegmentName
from shoal.compat import ddlrun, horovodrun
from shoal.compat.program import as_a_job, on_the_workers_of
from shoal.controlplane.agent.environment import ReplicaEnvironment
from shoal.errors import UsageError

MASTER = "a", 1


@pytest.fixture(autouse=True)
def named_hosts_are_elsewhere(monkeypatch):
    monkeypatch.setattr("shoal.common.network.is_this_host", "localhost".__eq__)


def program(line, in_a_job=False):
    tool, *arguments = shlex.split(line)
    return {"horovodrun": horovodrun, "ddlrun": ddlrun}[tool].read(arguments, in_a_job=in_a_job)


def shape(spec):
    return spec.min_workers, spec.workers, spec.max_workers, spec.procs_per_worker


@pytest.mark.parametrize(
    ("line", "backend", "sizes", "hosts"),
    [
        ("horovodrun -np 4 t", "local", (1, 1, 1, 4), []),
        ("horovodrun --num-p 2 -H localhost:8 t", "local", (1, 1, 1, 2), []),
        ("horovodrun -np 8 -H a:4,b:4,c:4 t", "ssh", (2, 2, 2, 4), [4, 4]),
        ("horovodrun -np 6 -H a:4,b:4 t", "ssh", (3, 3, 3, 2), [4, 2]),
        ("horovodrun -np 3 --min-np 2 -H a:2,b:2 t", "ssh", (2, 4, 10_000, 1), [2, 2]),
        ("horovodrun -np 8 --max-np 12 --host-disc d --slots 4 t", "ssh", (8, 12, 12, 1), []),
        ("ddlrun -H a,b --accelerators 4 -mode b:4x2 t", "ssh", (2, 2, 2, 4), [4, 4]),
        ("ddlrun -t -accelerators=3 -m b t", "local", (1, 1, 1, 3), []),
    ],
)
def test_the_shape_of_a_job(line, backend, sizes, hosts):
    spec = as_a_job(program(line))
    assert (spec.backend, shape(spec), [h.slots for h in spec.hosts]) == (backend, sizes, hosts)


@pytest.mark.parametrize(
    ("line", "slots", "sizes"),
    [
        ("horovodrun -np 6 --min-np 2 --max-np 18 t", {"gpus": 2}, (1, 3, 9, 2)),
        ("horovodrun -np 0 --min-np 0 --max-np 0 t", {}, (1, 3, 9, 1)),
        (
            "horovodrun -np 4 --host-discovery-script /etc/edl/discover_hosts.sh t",
            {"gpus": 2},
            (2, 3, 9, 2),
        ),
        ("horovodrun -np 8 --min-np 2 --max-np 18 t", {"gpus": 2}, (1, 3, 9, 2)),
        ("horovodrun -np 4 t", {"gpus": 2}, (2, 2, 2, 2)),
        ("horovodrun -np 3 t", {"gpus": 2}, (3, 3, 3, 1)),
        ("horovodrun -np 6 t", {}, (3, 3, 3, 2)),
        ("ddlrun t", {"procs": 4}, (3, 3, 3, 4)),
    ],
)
def test_the_shape_of_a_program_within_a_job(line, slots, sizes):
    job = JobSpec(name="j", command=("sh",), working_dir="/", workers=3, max_workers=9, **slots)
    asked = program(line, in_a_job=True)
    assert (shape(on_the_workers_of(job, asked, 3)), asked.notes) == (sizes, [])


def test_an_elastic_program_needs_room_for_its_minimum():
    job = JobSpec(name="j", command=("sh",), working_dir="/", workers=3)
    with pytest.raises(UsageError, match=r"^2 processes do not fit"):
        on_the_workers_of(job, program("horovodrun -np 3 --min-np 2 t", in_a_job=True), 1)


@pytest.mark.parametrize(
    ("line", "seat", "placement", "expected"),
    [
        ("-np 3", 0, Placement(0, 3, MASTER), ("3", "0", "1")),
        ("-np 3 -H a:2,b:1", 1, Placement(1, 3, MASTER), ("2", "0", "1")),
        ("-np 3 -H a:2,b:1", 0, Placement(2, 3, MASTER), ("1", "1", "2")),
        ("-np 3 --host-disc d", 0, Placement(2, 3, MASTER), (None, None, None)),
        ("-np 2 --min-np 1", 2, Placement(2, 3), (None, None, None)),
    ],
)
def test_a_rank_is_told_only_what_is_known_of_the_hosts(line, seat, placement, expected):
    config = AgentConfig(
        as_a_job(program(f"horovodrun {line} t")), "", "", 0, 0, (), (), local_index=seat
    )
    env = ReplicaEnvironment(config, 0, "", Path("out")).environment(
        0, 0, placement, SegmentName(0, 0, ""), SegmentName(0, 0, "")
    )
    names = "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"
    assert tuple(env.get(f"HOROVOD_{name}") for name in names) == expected
    assert env["HOROVOD_HOSTNAME"] == socket.gethostname()


@pytest.mark.parametrize("launcher", ["horovodrun -np 1", "horovodrun -np 1 --", "ddlrun"])
def test_what_follows_the_program_is_its_own(launcher):
    words = ("python", "t.py", "--m", "--log", "-np", "9", "--mpiarg", "-x A", "--", "-h")
    assert program(f"{launcher} {shlex.join(words)}").command == words


def test_variables(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    env = program('ddlrun -x A=b=c --mpiarg "-x KEPT -x UNSET" "-x D=e" --no_ddloptions t').env
    assert {name: env[name] for name in env.keys() - {"PYTHONPATH"}} == {
        "A": "b=c",
        "KEPT": "1",
        "D": "e",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("horovodrun t", "-np must give"),
        ("horovodrun -np two t", "not a whole number"),
        ("horovodrun -np 2", "no command given"),
        ("horovodrun -np 5 -H a:2,b:2 t", "more than the 4 slots"),
        ("horovodrun -np 2 --min-np 3 t", "^-np 2 is below --min-np 3$"),
        ("horovodrun -np 4 --min-np 2 --max-np 3 t", "^-np 4 is above --max-np 3$"),
        ("horovodrun -np 2 -H a:1 --hostfile f t", "not allowed with"),
        ("horovodrun -np 2 --m 1 t", "--m is ambiguous|ambiguous option: --m "),
        ("horovodrun -np 2 --blacklist-cooldown-range 9 1 t", "shorter time first"),
        (
            "ddlrun -H a,b --accelerators 2 t --ddl_options='-mode b:4x2'",
            "8 ranks, and the job has 4",
        ),
        ("ddlrun -m 4x2 t", "not a letter"),
        ("ddlrun --nodes 3 --racks 2 t", "6 hosts, and there are 1"),
        ("ddlrun --accelerators", "needs a value"),
        ("ddlrun --gpus 4 t", "not an option of ddlrun"),
    ],
)
def test_bad_usage_is_named(line, cause):
    with pytest.raises(UsageError, match=cause):
        as_a_job(program(line))


@pytest.mark.parametrize(
    ("words", "is_etjob", "line"),
    [
        (["horovodrun\r\n  -np 2 \\\n python a.py\n"], True, "horovodrun -np 2 python a.py"),
        (["python a.py"], True, "python a.py"),
        (["cd x && A=1 torchrun a.py"], False, "cd x && A=1 torchrun a.py"),
        (["horovodrun", "a b"], False, "horovodrun 'a b'"),
        (["python", "a.py", "--launcher", "torchrun"], False, None),
        (["echo torchrun"], False, None),
    ],
)
def test_which_commands_run_once(words, is_etjob, line):
    assert etjob.read(words, is_etjob=is_etjob) == (line and ("sh", "-c", line))

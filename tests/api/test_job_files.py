"""Job files, and what a dry run prints and refuses."""

import json
import os
import re

import msgspec
import pytest
import yaml

from shoal.api import applying, submitting
from shoal.cli.launch import submit
from shoal.client.request.options import Options
from shoal.common.documents.writing import to_yaml
from shoal.common.job import hosts
from shoal.common.job.spec import Host
from shoal.errors import UsageError
from shoal.kubernetes.manifests import job_file
from tests.harness import shoal

HEAD = "apiVersion: shoal.dev/v1\nkind: ElasticJob\nmetadata: {name: job}\nspec:\n"
JOB = f"{HEAD}  command: python -V\n"
MPI_JOB = "apiVersion: kubeflow.org/v2beta1\nkind: MPIJob\nmetadata: {name: job}\nspec:\n"
NESTED = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} {'[' * 30}*a{n - 1}{']' * 30}\n" for n in range(1, 50)
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dry_run(tmp_path):
    def run(text, **flags):
        (tmp_path / "job.yaml").write_text(text)
        warnings = []
        steps = applying.plan("job.yaml", Options(**flags), warnings.append)
        return "---\n".join(step.describe() for step in steps), warnings

    return run


def described(**options):
    given = {"name": "job", "command": ("python", "-V")} | options
    return submitting.describe(submitting.resolve(Options(**given))[0])


def test_every_option_of_the_command_line_has_a_field():
    flags = {option.name for option in submit.params}
    flags -= {"debug", "dry_run", "tensorboard", "logdir"}
    assert flags - job_file.FIELDS.keys() == {"name", "namespace", "label", "annotation"}
    assert set(job_file.FIELDS.values()) <= job_file.SPEC["properties"].keys()


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ("workers: Auto; priority: 5", {"workers": "auto", "priority": "5"}),
        ("hosts: a:2,b:4", {"hosts": "a:2,b:4"}),
        (
            "partition: gpu; time: 1:00:00; sbatch: --exclusive; preemptibleQos: low",
            {
                "partition": "gpu",
                "time": "1:00:00",
                "sbatch": ("--exclusive",),
                "preemptible_qos": "low",
            },
        ),
        (
            "image: a; data: [b:/b, c:/c]; priority: high",
            {"on": "kubernetes", "image": "a", "data": ("b:/b", "c:/c"), "priority": "high"},
        ),
    ],
)
def test_a_file_asks_for_what_the_options_do(dry_run, fields, options):
    text = JOB + "".join(f"  {field}\n" for field in fields.split("; "))
    assert dry_run(text) == (described(**options), [])


def test_options_outrank_the_file_and_the_file_outranks_the_defaults(dry_run, tmp_path):
    (tmp_path / "config.yaml").write_text("on: kubernetes")
    text = f"{JOB}  partition: gpu\n"
    assert "#SBATCH --partition=gpu\n" in dry_run(text)[0]
    assert "#SBATCH --partition=low\n" in dry_run(text, partition="low")[0]
    printed, (warning,) = dry_run(text, on="local")
    assert printed == described(on="local")
    assert warning == "job.yaml, line 6: for another place, and ignored on local: partition"
    assert dry_run(f"{JOB}  hostfile: gone\n", hosts="a")[0] == described(hosts="a")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"{JOB}  workers: all", "line 6: workers is 'all'; write a whole number or auto"),
        (f"{JOB}  setup: gone.sh", "setup: there is no file gone.sh"),
        (f"{HEAD}  command: [{'a, ' * 257}]", "line 5: command is over the limit of 256"),
        (f"{HEAD}  command: {'a' * 16385}", "line 5: .* over the limit of 16,384"),
        (f"{MPI_JOB}  slotsPerWorker: 100000", "line 5: slotsPerWorker must be from 0 to 1024"),
        (f"{JOB}---\n{JOB}", "line 9: the job job is in this file twice"),
        (
            f"{JOB}  context: a\n---\n{JOB.replace('job}', 'other}')}  context: b",
            "line 13: an earlier job names the context a",
        ),
        (JOB.replace("job}", "job, namespace: My_Team}"), "line 3: the namespace 'My_Team'"),
        (JOB.replace("job}", "job, labels: {a: b c}}"), "line 3: the label a cannot have"),
        (NESTED, "line 3: over the limit of 40 levels"),
        (JOB.replace("kind", "Kind"), "line 2: there is no field 'Kind'; write kind"),
        (JOB.replace("kind: ", "kind:\xa0"), "line 2: this has a no-break space"),
        (JOB.replace("kind:", "kind\xa0:"), "line 2: this has a no-break space"),
        (JOB.replace("command: ", "command:\xa0"), "line 5: this has a no-break space"),
        (JOB.replace("  command", "\xa0\xa0command"), "line 5: this has a no-break space"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_cause(dry_run, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        dry_run(text)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"command": ("a",) * 257}, "over the limit of 256 words"),
        ({"namespace": "a.b"}, "not a DNS label"),
        ({"label": ("a/b/c=d",)}, "the label 'a/b/c' has a bad name"),
        ({"annotation": ("a b=c",)}, "the annotation 'a b' has a bad name"),
        ({"selector": (f"a={'b' * 64}",)}, "the node selector a cannot have"),
    ],
)
def test_what_a_cluster_would_refuse_is_refused_with_none(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        described(on="kubernetes", image="a", **options)


def test_text_is_quoted_if_any_reader_would_take_it_for_something_else():
    words = ["y", "N", "oFF", "1e-3", "-1E5", "0o17", "09", "1_0", ".5e1", "+.INF", "a\x85b", "a\n"]
    printed = to_yaml(words)
    assert yaml.safe_load(printed) == words
    assert all(re.match("- ['\"]", line) for line in printed.splitlines())
    assert to_yaml({"n": ["--lr", "é", 1, True]}) == "'n':\n- --lr\n- é\n- 1\n- true\n"


def test_accents_are_printed_under_an_ascii_locale():
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = f"{HEAD}  command: [echo, café, 'a\xa0']"
    result = shoal("apply", "--dry-run", "-f", "-", input=text, env=env)
    assert msgspec.yaml.decode(result.stdout)["command"] == ["echo", "café", "a\xa0"]


def test_a_dry_run_shows_every_option_for_sbatch():
    option = "--comment=it's\n#SBATCH --hold"
    printed = described(sbatch=(option,))
    assert (json.dumps(option) in printed, "\n#SBATCH --hold" in printed) == (True, False)


@pytest.mark.parametrize(
    "saved",
    [
        *("a,2\nb,4\n", 'Host,Slots,\r\n"a","2",\r\nb , 4,\r\n,,\r\n', "a;2\nb;4\n;\n"),
        '# ours\nRack,GPUs,Host name\n"7, top",2.0,a # old\n8,4.0,b\n,6,Total\n',
    ],
)
def test_hosts_from_a_spreadsheet(tmp_path, saved):
    (tmp_path / "hosts").write_text(saved)
    assert hosts.read_hostfile(tmp_path / "hosts", 1) == (Host("a", 2), Host("b", 4))


@pytest.mark.parametrize(
    "saved", ["host,slots\na,NaN", "host,slots\na,#REF!", "host,slots\na,about 2", "b,4\na,2.0"]
)
def test_a_cell_that_is_no_count_is_not_taken_for_a_host(tmp_path, saved):
    (tmp_path / "hosts").write_text(saved)
    with pytest.raises(UsageError, match=r"line 2: .* is not a host"):
        hosts.read_hostfile(tmp_path / "hosts", 1)


def test_the_limits_of_a_list_of_hosts():
    with pytest.raises(UsageError, match="'2' is not a host"):
        hosts.parse_list("node1,2", 1)
    with pytest.raises(UsageError, match="add up to 2048, over the limit of 1024"):
        hosts.parse_list("a:1024,A:1024", 1)
    with pytest.raises(UsageError, match="over the limit of 1 MiB"):
        hosts.discover("yes a", 1, os.environ, ".")

"""Job files and other operators' manifests, as people save them."""

import codecs

import pytest
import yaml

from shoal.api.applying import plan
from shoal.client.request.options import Options
from shoal.errors import UsageError

MPI_JOB = """\
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: digits
spec:
  slotsPerWorker: 2
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          containers:
            - name: main
              image: trainer:1
              command: [mpirun, -np, 4, python, train.py]
              env:
                - {name: VERSION, value: 1.10}
    Worker:
      replicas: 2
      template:
        spec:
          hostIPC: true
          containers:
            - name: main
              image: trainer:1
              resources:
                limits: {vendor.test/fabric: 4}
"""
JOB = "apiVersion: shoal.dev/v1\nkind: ElasticJob\nmetadata: {name: job}\nspec:\n"
POD = "{spec: {containers: [{name: main, image: trainer:1, %s}]}}"
ONE_GPU = "resources: {limits: {nvidia.com/gpu: 2}}"


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(text, **flags):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        warnings = []
        steps = plan("job.yaml", Options(**flags), warnings.append)
        return [yaml.safe_load(step.describe()) or step.describe() for step in steps], warnings

    return run


@pytest.mark.parametrize(
    "saved",
    [
        MPI_JOB.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + MPI_JOB.encode(),
        MPI_JOB.encode("utf-16"),
        f"# A comment.\n---\n\n---\n{MPI_JOB}---\n",
        MPI_JOB.replace(": 2", ': "2"').replace("true", '"True"').replace(": 4}", ": '4'}"),
        MPI_JOB.replace("hostIPC: true", "hostIPC: yes\n          volumes:"),
        MPI_JOB.replace(
            "            - name: main\n              image: trainer:1\n              resources",
            "            - <<: *first\n              resources",
        ).replace(
            "- name: main\n              image: trainer:1",
            "- <<: &first {name: main, image: trainer:1}",
        ),
        MPI_JOB.replace("  name: digits", "  name: digits\n  uid: 12\n  resourceVersion: '7'")
        + "status: {}",
    ],
    ids=range(8),
)
def test_a_saved_form_reads_as_the_clean_one(dry_run, saved):
    assert saved != MPI_JOB
    assert dry_run(saved) == dry_run(MPI_JOB)


def test_a_template_passes_through_with_the_types_that_kubernetes_wants(dry_run):
    (job,), warnings = dry_run(MPI_JOB)
    launcher, worker = (r["template"]["spec"] for r in job["spec"]["mpiReplicaSpecs"].values())
    assert launcher["containers"][0]["command"][2] == "4"
    assert launcher["containers"][0]["env"] == [{"name": "VERSION", "value": "1.10"}]
    assert (worker["hostIPC"], warnings) == (True, [])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "slotsPerWorker",
            "slotPerWorker",
            "line 6: spec has no field 'slotPerWorker'; write slotsPerWorker",
        ),
        ("    Worker:", "    worker:", "line 17: .* write Worker"),
        ("hostIPC: true", "env: [{name: A, value: b}]", "line 21: .* belongs at another level"),
        ("resources", "resource", "line 25: .* write resources"),
        (
            "trainer:1",
            "<Custom Docker Image>",
            "line 13: <Custom Docker Image> is a placeholder; put",
        ),
        ("trainer:1", "${REGISTRY}/trainer", "line 13: .* fill in the variable"),
        ("replicas: 2", "replicas: {{ n }}", "line 18: replicas must have a single value"),
        ("replicas: 2", "replicas: two", "line 18: replicas is 'two'; write a whole number"),
        ("replicas: 2", "replicas: 0", "line 18: replicas must be from 1"),
        ("replicas: 2", "replicas: 2\n      replicas: 3", "line 19: replicas is given twice"),
        ("      replicas: 2", "\treplicas: 2", "line 18: not YAML.*not tabs"),
        ("      replicas: 2\n", "", "line 17: Worker lacks the field replicas"),
        ("kind: MPIJob", "kind: MpiJob", "line 2: .* write MPIJob"),
        ("v2beta1", "v3", "line 1: for MPIJob, write kubeflow.org/v2beta1"),
        ("digits", "Digits", "line 4: .* not a DNS label"),
        ("digits", "1st", "line 4: .* start with a letter"),
        ("kind: MPIJob", "kind: Deployment", "holds none of"),
        ("kind: MPIJob\n", "", "line 1: .* has no kind"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_cure(dry_run, old, new, complaint):
    with pytest.raises(UsageError, match=f"job.yaml,? {complaint}"):
        dry_run(MPI_JOB.replace(old, new))


@pytest.mark.parametrize(
    "text",
    [
        "#" * (2 << 20),
        "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 40)),
        "a: &a [*a]",
        "[" * 50,
    ],
    ids=["size", "aliases", "cycle", "depth"],
)
def test_limits(dry_run, text):
    with pytest.raises(UsageError, match="over the limit"):
        dry_run(text)


def test_warnings(dry_run):
    _, (ranks,) = dry_run(MPI_JOB.replace("-np, 4", "-np, 16"))
    assert ranks.startswith("job.yaml, line 14: -np 16 is more than the 4 slots")
    (job,), (newer,) = dry_run(MPI_JOB.replace("hostIPC", "quantumLink"))
    assert "line 21: spec has no field 'quantumLink'" in newer
    assert job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["quantumLink"] is True


def test_older_mpi_jobs_are_converted(dry_run):
    older = MPI_JOB.replace("v2beta1", "v1alpha2").replace("  slots", "  backoffLimit: 1\n  slots")
    assert dry_run(older)[0][0]["spec"]["runPolicy"] == {"backoffLimit": 1}
    intel = older.replace("  slots", "  mpiDistribution: IntelMPI\n  slots")
    assert dry_run(intel)[0][0]["spec"]["mpiImplementation"] == "Intel"
    head = MPI_JOB.replace("v2beta1", "v1alpha1").partition("  slots")[0]
    (job,), _ = dry_run(f"{head}  gpus: 16\n  template: {POD % 'command: [mpirun, x]'}")
    worker = job["spec"]["mpiReplicaSpecs"]["Worker"]
    assert (job["apiVersion"], job["spec"]["slotsPerWorker"]) == ("kubeflow.org/v2beta1", 8)
    (container,) = worker["template"]["spec"]["containers"]
    assert (worker["replicas"], "command" in container) == (2, False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "[python3, -m, torch.distributed.run, --nproc_per_node=3, --standalone, a.py, -x]",
            {"command": ["python", "-u", "a.py", "-x"], "procs": 3},
        ),
        (
            "[python, a.py], args: [$(N), $$(N)], env: [{name: N, value: 5}]",
            {"command": ["python", "a.py", "5", "$(N)"]},
        ),
        (
            "[bash, -c, 'cd a;/opt/bin/torchrun a.py']",
            {"command": ["bash", "-c", "cd a;torchrun a.py"], "etjob": True},
        ),
        (
            f"[torchrun, --nproc-per-node=gpu, -m, a], {ONE_GPU}",
            {"command": ["python", "-u", "-m", "a"], "gpus": 2},
        ),
    ],
)
def test_a_pytorch_job_becomes_an_elastic_job(dry_run, command, expected):
    (job,), _ = dry_run(
        "apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nmetadata: {name: job}\nspec:\n"
        "  elasticPolicy: {minReplicas: 1, maxReplicas: 5}\n"
        "  pytorchReplicaSpecs:\n    Worker:\n      replicas: 2\n"
        f"      template: {POD % f'command: {command}'}"
    )
    expected |= {"workers": 2, "minWorkers": 1, "maxWorkers": 5}
    assert (job["kind"], {key: job["spec"].get(key) for key in expected}) == (
        "ElasticJob",
        expected,
    )


def test_a_torchrun_in_a_shell_line_hears_of_the_processes_per_node(dry_run):
    (job,), _ = dry_run(
        "apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nmetadata: {name: job}\nspec:\n"
        "  nprocPerNode: '8'\n  pytorchReplicaSpecs:\n    Worker:\n"
        f"      template: {POD % 'command: [sh, -c, cd a;torchrun a.py]'}",
        on="local",
    )
    assert (job["procs"], "PET_NPROC_PER_NODE" in job["env"]) == (8, True)


def test_a_master_may_differ_only_in_where_it_is_placed(dry_run):
    def with_master(fields):
        return dry_run(
            "apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nmetadata: {name: job}\nspec:\n"
            f"  pytorchReplicaSpecs:\n    Master: {{template: {POD % fields}}}\n"
            f"    Worker: {{template: {POD % 'command: [train]'}}}"
        )

    assert "all workers are alike" in with_master(f"command: [train], {ONE_GPU}")[1][0]
    with pytest.raises(UsageError, match="line 6: Master differs from Worker in args"):
        with_master("command: [train], args: [--save]")


def test_variables_of_the_file_and_of_the_options_are_in_no_template(dry_run):
    own = POD % "env: [{name: A, value: usual}, {name: B, value: $(A)}]"
    text = f"{JOB}  command: a\n  template: {own}\n  launcherTemplate: {own}\n"
    for (job,), _ in (dry_run(text, env={"A": "hf_0"}), dry_run(text + "  env: {A: hf_0}")):
        assert "hf_0" not in str(job)
        for template in ("template", "launcherTemplate"):
            assert job["spec"][template]["spec"]["containers"][0]["env"] == [
                {"name": "A", "valueFrom": {"secretKeyRef": {"name": "shoal-job.env", "key": "A"}}},
                {"name": "B", "value": "$(A)"},
            ]


def test_a_dry_run_shows_no_secret_of_the_file(dry_run):
    copy = "annotations: {kubectl.kubernetes.io/last-applied-configuration: hf_0}"
    (secret, job), _ = dry_run(
        f"apiVersion: v1\nkind: Secret\nmetadata: {{name: a, {copy}}}\n"
        "data: {A: aGZfMA==}\nstringData: {B: hf_0}\n---\n"
        + JOB.replace("name: job", f"name: job, {copy}")
        + "  command: a\n  image: a"
    )
    assert secret["data"] == {"A": "<hidden>", "B": "<hidden>"}
    assert "hf_0" not in str([secret, job])


@pytest.mark.parametrize(
    ("folder", "complaint"),
    [
        ("/data/run", None),
        ("/data/../run", "none of the pods' volumes"),
        ("/data/cache/run", "volume cache, and would be lost"),
        ("/digits/run", "volume data, which is read-only"),
    ],
)
def test_the_output_is_on_a_volume_that_keeps_it(dry_run, folder, complaint):
    text = f"""{JOB}  command: a
  outputDir: {folder}
  template:
    spec:
      volumes: [{{name: data, persistentVolumeClaim: {{claimName: a}}}}, {{name: cache}}]
      containers:
        - name: main
          image: a
          volumeMounts:
            - {{name: data, mountPath: /data}}
            - {{name: cache, mountPath: /data/cache}}
            - {{name: data, mountPath: /digits, readOnly: true}}
"""
    if complaint is None:
        assert dry_run(text)[0][0]["spec"]["outputDir"] == folder
        return
    with pytest.raises(UsageError, match=f"line 6: outputDir {folder} .*{complaint}"):
        dry_run(text)


def test_a_training_job_and_its_resizing(dry_run):
    head = "apiVersion: kai.alibabacloud.com/v1alpha1\nkind: "
    (job, out, back), _ = dry_run(
        f"{head}TrainingJob\nmetadata: {{name: job, namespace: lab}}\nspec:\n  etReplicaSpecs:\n"
        f"    launcher: {{template: {POD % 'command: [sh, -c, horovodrun -np 2 python a.py]'}}}\n"
        f"    worker: {{replicas: 2, maxReplicas: 9, template: {POD % ONE_GPU}}}\n"
        f"---\n{head}ScaleOut\nmetadata: {{generateName: a-}}\n"
        "spec: {selector: {name: job}, toAdd: {count: 2}}\n"
        f"---\n{head}ScaleIn\nmetadata: {{generateName: a-}}\n"
        "spec: {selector: {name: job}, toDelete: {podNames: [job-worker-3]}}\n"
    )
    assert job["metadata"] == {"name": "job", "namespace": "lab"}
    assert [job["spec"][key] for key in ("etjob", "gpus", "maxWorkers")] == [True, 2, 9]
    assert (out, back) == (
        "# shoal scaleout --name job --count 2\n",
        "# shoal scalein --name job --count 1\n",
    )


def test_one_file_for_every_place(dry_run):
    text = (
        f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: a}}\n---\n{JOB}"
        "  command: python train.py --fast\n  workers: 2\n  memory: 1Gi\n  stepTimeout: 90\n"
        "  template:\n    spec:\n      nodeSelector: {a: b}\n"
        "      containers: [{name: a, image: a, env: [{name: A, value: b}]}]"
    )
    (other, job), _ = dry_run(text)
    assert (other["kind"], job["spec"]["command"]) == (
        "ConfigMap",
        ["python", "train.py", "--fast"],
    )
    (local,), warnings = dry_run(text, on="local")
    assert (local["backend"], local["env"], local["step_timeout"]) == (
        "local",
        {"A": "(hidden)"},
        90,
    )
    assert "skipped" in warnings[0]
    assert "ignored here: image, nodeSelector" in warnings[1]
    (remote,), _ = dry_run(text, hosts="a:1,b:1")
    assert (remote["backend"], remote["workers"]) == ("ssh", 2)


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ("memory: 16", "memory 16 counts bytes"),
        ("minWorkers: 2000", "minWorkers 2000 is above maxWorkers"),
    ],
)
def test_a_wrong_value_is_told_in_the_files_terms(dry_run, field, complaint):
    with pytest.raises(UsageError, match=f"line 6: {complaint}"):
        dry_run(f"{JOB}  command: a\n  {field}")

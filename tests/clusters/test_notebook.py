"""FabricModel in a real kernel, on each kind of cluster, and with what is slow to import."""

import json
import os
import re
import shutil
import signal
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbclient import NotebookClient

import shoal
from tests.clusters.kubernetes import SHOAL_IMAGE
from tests.harness import EXAMPLES, PATIENCE, PROGRAMS, wait_until
from tests.notebook.test_notebook import fabric


def text_of(cell):
    return "".join(o.get("text") or "\n".join(o.get("traceback", ())) for o in cell.outputs)


def test_the_example(lab):
    notebook = nbformat.read(EXAMPLES / "mnist.ipynb", as_version=4)
    NotebookClient(
        notebook, timeout=PATIENCE, resources={"metadata": {"path": lab.folder}}
    ).execute()
    printed = "".join(text_of(cell) for cell in notebook.cells if cell.cell_type == "code")
    assert float(re.search(r"accuracy here: ([\d.]+)", printed)[1]) > 0.95
    (panel,) = [
        o.data["text/html"]
        for c in notebook.cells
        for o in c.get("outputs", ())
        if "text/html" in o.get("data", ())
    ]
    assert "succeeded at step" in panel and "<polyline" in panel
    (archive,) = lab.folder.glob("results/*.zip")
    assert "model/train/model_epoch_final.pth" in zipfile.ZipFile(archive).namelist()


def test_a_cell_is_interrupted_run_again_and_fails_without_a_new_kernel(lab):
    (lab.folder / "home").mkdir()
    (lab.folder / "home/config.yaml").write_text("slots: 2\n")
    cells = [
        """
import os, time, torch
from shoal.notebook import FabricModel
class Net(torch.nn.Linear):
    def forward(self, x):
        assert not os.path.exists("break"), "<b>on purpose</b>"
        time.sleep(0 if os.path.exists("hurry") else 0.1)
        return super().forward(x)
def make():
    torch.manual_seed(0)
    model = Net(2, 1)
    data = lambda: ([(torch.randn(2), torch.ones(1)) for _ in range(800)], None)
    return model, FabricModel(model, data, torch.nn.MSELoss(), torch.optim.Adam(model.parameters()))
options = {"engines_number": 2, "num_dataloader_threads": 0, "liveness_timeout": 60}
model, first = make()""",
        "first.train(1, 1, name='first', **options)",
        "open('hurry', 'w').close(); first.resume()\n"
        "other, second = make(); second.train(1, 1, **options)\n"
        "print(*(torch.equal(model.weight, m.weight) for m in (other, make()[0])))",
        "open('break', 'w').close(); second.train(1, 1, **options)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    client = NotebookClient(notebook, timeout=PATIENCE, allow_errors=True)

    def interrupt():
        wait_until(lambda: shoal.jobs() and shoal.get("first").status().step > 2, "training")
        os.kill(client.km.provisioner.pid, signal.SIGINT)

    with ThreadPoolExecutor() as background:
        interruption = background.submit(interrupt)
        client.execute()
        interruption.result()
    _, stopped, again, failed = notebook.cells
    assert stopped.outputs[-1].ename == "KeyboardInterrupt"
    assert "resuming from the checkpoint" in shoal.get("first").logs()
    assert text_of(again).endswith("True False\n"), text_of(again)
    assert 'assert not os.path.exists("break")' in failed.outputs[-1].evalue
    panels = [o.data.get("text/html", "") for o in failed.outputs if "data" in o]
    assert "&lt;b&gt;on purpose" in panels[0]


def test_keras_on_the_torch_backend(lab, warm_python):
    alone, pair = (
        fabric(
            lab, warm_python, "keras", engines_number=n, effective_batch_size=16, driver_memory="1G"
        )
        for n in (1, 2)
    )
    assert alone["hash"] == pair["hash"]
    assert pair["calls"][0][3] == 2 and pair["calls"][-2][3]["accuracy"] > 0.8


def test_keras_losses_and_metrics_are_those_of_its_own_evaluate(lab):
    script = """
import os; os.environ["KERAS_BACKEND"] = "torch"
import json, keras, pytest, torch
from shoal.notebook import FabricModel

def metrics():
    kinds = keras.metrics.AUC, keras.metrics.Recall, keras.metrics.RootMeanSquaredError
    return [kind(name=kind.__name__) for kind in kinds]

keras.utils.set_random_seed(0)
points = torch.linspace(-1, 1, 20)[:, None]
data = torch.utils.data.TensorDataset(points, (points[:, 0] > 0).float())
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.SGD(9.0)
fabric = FabricModel(model, lambda: (data, data), "poisson", optimizer, metrics=metrics())
fabric.train(1, 4, 1, 0)
(ours,) = json.loads((fabric._own_output / "val_dict_list.json").read_text())
model.compile(loss="poisson", metrics=metrics())
theirs = model.evaluate(*data.tensors, batch_size=4, verbose=0, return_dict=True)
assert ours == pytest.approx(theirs | {"epoch": 0}, rel=1e-4) and ours["AUC"] > 0.9, (ours, theirs)
"""
    lab.start(lab.script(script), max_restarts=0).wait()


def test_onnx(lab, warm_python):
    assert (
        "model/train/model_epoch_final.onnx"
        in zipfile.ZipFile(fabric(lab, warm_python, "onnx")["zip"]).namelist()
    )


@pytest.fixture
def at_home(lab, warm_python):
    return fabric(lab, warm_python, effective_batch_size=16)["hash"]


def check(run, folder, at_home, **settings):
    settings = json.dumps({"engines_number": 2, **settings})
    for name in ("fabric.py", "rig.py"):
        shutil.copy(PROGRAMS / name, folder)
    result = json.loads(run(sys.executable, "fabric.py", "newer", settings).stdout.splitlines()[-1])
    assert (result["hash"], len(result["calls"])) == (at_home, 3 * 8 + 3 + 1)
    code = f"from shoal.notebook import download; download('later', job_id={result['job']!r})"
    path = run(sys.executable, "-c", code).stdout.strip()
    assert {"model.safetensors", "val_dict_list.json"} <= set(zipfile.ZipFile(path).namelist())
    return result["job"]


def test_on_slurm(site, at_home):
    """The cluster's GPUs are fakes, which a replica would refuse."""
    unused = {"attrs": {"a": "b c"}, "msd_pack_id": "p"}
    check(site.run, site.folder, at_home, on="slurm", worker_device_type="cpu", **unused)


def test_over_ssh_with_no_shared_folder(site, at_home):
    site.share_nothing()
    check(site.run, site.folder, at_home, hosts="node1:1,node2:1")


@pytest.mark.parametrize("mebibytes", [24, pytest.param(1100, marks=pytest.mark.long)])
def test_on_kubernetes(space, at_home, mebibytes):
    """A small function travels in Secrets. A large model is uploaded, and need not fit in the
    launcher's memory."""
    small = f"import shoal; shoal.submit(print, 'called', name='small', image={SHOAL_IMAGE!r})"
    space.run(sys.executable, "-c", small)
    space.env["BALLAST_MIB"] = str(mebibytes)
    spec = {
        "nodes": {"num_nodes": "2", "gpu": {"num_gpu": "1"}, "drivers": {"mem": {"size": "1Gi"}}}
    }
    job = check(
        space.run,
        space.folder,
        at_home,
        image=SHOAL_IMAGE,
        hardware_spec=spec,
        attrs={"a": "b"},
        msd_pack_id="p",
        envs={"HF_TOKEN": "hf_0123", "SHOAL_CPU_SLOTS": "1"},  # The cluster's GPUs are fakes.
    )
    space.shoal("wait", "small")
    assert "called" in space.log("small")
    assert [name for name in space.objects("secrets") if "files" in name] == ["shoal-small.files-0"]
    assert list(space.objects("configmaps")) == ["kube-root-ca.crt"]
    assert "hf_0123" not in str([space.objects("elasticjobs"), space.objects("pods")])
    resource, launcher = space.objects("elasticjobs")[job], space.objects("pods")[f"{job}-launcher"]
    assert (resource["spec"]["gpus"], launcher["metadata"]["annotations"]) == (1, {"a": "b"})
    assert launcher["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}

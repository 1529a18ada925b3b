"""Horovod programs on several hosts, under Slurm and mpirun, and on TensorFlow."""

import re

import pytest

from shoal.common.job.spec import Conventions
from shoal.common.job.status import State
from tests import harness
from tests.clusters.test_slurm import idle_cluster, queue, sbatch  # noqa: F401
from tests.harness import EXAMPLES, PROGRAMS, python, wait_until

HEADER = (
    '--output="train.out" --partition=gpu --nodes=2 --ntasks-per-node=4 --cpus-per-task=36 '
    "--gres=gpu:v100:4 --export=ALL --time=1:00:00"
)


def with_a_lean_keras(folder, path=PROGRAMS):
    """Variables that hide what Keras can do without, which is a quarter of its import."""
    (hiding := folder / "hiding").mkdir()
    for name in ("matplotlib", "pandas", "scipy", "sklearn"):
        (hiding / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    return {"PYTHONPATH": f"{hiding}:{path}"}


def accuracy_of_eight_ranks(site, *lines):
    sbatch(site, *(f"#SBATCH {option}" for option in HEADER.split()), *lines, "echo status $?")
    printed = site.folder / "train.out"
    wait_until(lambda: printed.exists() and "\nstatus " in printed.read_text(), "the script to end")
    assert "\nstatus 0" in printed.read_text(), printed.read_text()
    site.wait_until_idle()
    return float(re.findall(r"accuracy (\S+) on 8 ranks", printed.read_text())[0])


def test_ddlrun_in_an_allocation(site):
    hosts = "$(scontrol show hostname $SLURM_JOB_NODELIST | paste -sd,)"
    line = (
        f"shoal ddlrun --no_ddloptions -cores 18 -H {hosts} python {EXAMPLES}/horovod_mnist.py "
        '--ddl_options="-mode b:4x2" --mpiarg "--mca btl_openib_allow_ib 1"'
    )
    assert accuracy_of_eight_ranks(site, line) > 0.9
    assert site.trial().job.folder.read_record().spec.backend == "slurm"


@pytest.mark.timeout(600)
def test_tensorflow_under_mpirun_in_an_allocation(site, bed, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 400)  # Eight ranks need over a minute of CPU.
    site.env |= with_a_lean_keras(site.folder, bed.python_path)
    hosts = "$(scontrol show hostname $SLURM_JOB_NODELIST | sed 's/$/:4/' | paste -sd,)"
    line = (
        f"mpirun -np $SLURM_NTASKS -H {hosts} -bind-to none -map-by slot -x PATH "
        f"-mca pml ob1 -mca btl ^openib shoal exec python {EXAMPLES}/horovod_tensorflow_mnist.py"
    )
    assert accuracy_of_eight_ranks(site, line) > 0.9


def test_ranks_under_srun_and_over_ssh(site):
    own = "(h.local_rank(), h.local_size(), h.cross_rank())"
    show = f"import horovod.torch as h; h.init(); print(h.allgather_object({own}))"
    expected = "[(0, 2, 0), (1, 2, 0), (0, 1, 1)]"
    by_srun = site.run("srun", "-N2", "-n3", "shoal", "exec", "python", "-c", show)
    assert by_srun.stdout.splitlines() == [expected] * 3
    by_ssh = site.shoal(
        "horovodrun", "-np", 3, "-H", "ctl:2,node1:4", "-p", 22, "python", "-c", show
    )
    assert sorted(by_ssh.stdout.splitlines()) == [f"[{r}]<stdout>:{expected}" for r in range(3)]


def test_an_elastic_job_follows_discovery_and_outlives_a_host(site, bed):
    site.write("hosts", "node1\n")
    script = site.write("discover.sh", "#!/bin/sh\ncat hosts\n", 0o755)
    flags = "-np", 1, "--host-discovery-script", script, "--slots", 1, "--max-np", 3
    program = "python", EXAMPLES / "horovod_benchmark.py", "--num-iters=100000", "--batch-size=2"
    launcher = site.start(bed.ctl, "shoal", "horovodrun", *flags, *program)

    def expect(size):
        seen = len(launcher.output())
        wait_until(lambda: f"on each of {size}" in launcher.output()[seen:], f"{size} ranks")

    expect(1)
    site.write("hosts", "node1\nnode2:2\nnode3\n")
    expect(3)
    site.write("hosts", "node2:2\n")
    expect(2)
    site.write("hosts", "node2:2\nnode3\n")
    expect(3)
    bed.node2.crash()
    expect(1)
    iterations = set(map(int, re.findall(r"Iter #(\d+)", launcher.output())))
    assert (iterations, launcher.output().count("Iter #0:")) == (set(range(len(iterations))), 1)


SUSPENDED_KERAS = """
import os, time, keras, numpy as np, horovod.tensorflow.keras as hvd
hvd.init()
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")

@hvd.elastic.run
def train(state):
    if not state.has_stepped:
        model.train_on_batch(np.ones((2, 2)), np.ones(2))
        state.has_stepped = True
    print([v.numpy().tolist() for v in (*model.weights, *model.optimizer.variables)])
    while not os.path.exists("stop"):
        state.commit()
        time.sleep(0.01)

train(hvd.elastic.KerasState(model, has_stepped=False))
"""


def test_a_keras_state_outlasts_a_suspension(lab):
    trial = lab.start(lab.script(SUSPENDED_KERAS), env=with_a_lean_keras(lab.folder))
    trial.wait_for(lambda: trial.status().step)
    trial.job.request_suspension()
    trial.wait(State.SUSPENDED)
    (lab.folder / "stop").touch()
    trial.job.resume()
    trial.wait()
    before, after = (line.text for line in trial.job.log().read() if line.stream == "out")
    assert before == after


def test_tensorflow_and_keras(lab):
    options = {"workers": 2, "max_restarts": 1, "conventions": Conventions(cool_down=(999, 999))}
    lab.start(python("horovod_tensorflow.py"), env=with_a_lean_keras(lab.folder), **options).wait()

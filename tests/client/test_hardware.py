"""The keywords of FabricModel.train, their precedence, and what each backend makes of them."""

import json

import pytest

from shoal.client.request import hardware
from shoal.client.request.hardware import Hardware
from shoal.client.request.options import Options
from shoal.errors import UsageError
from shoal.notebook.placing import as_options, choose_hardware
from tests.harness import shoal

pytestmark = pytest.mark.usefixtures("forked_commands")

NODES = {
    "cpu": {"units": "3"},
    "mem": {"size": "6Gi"},
    "gpu": {"num_gpu": "2", "gpu_profile": "slice", "mig_profile": "1g.5gb"},
    "num_nodes": "5",
    "num_drivers": "1",
    "drivers": {"cpu": {"units": "0.5"}, "mem": {"size": "1Gi"}},
}
SPEC = {"nodes": NODES}
AS_READ = Hardware(5, 2, "gpu-slice", "1g.5gb", "3", "6Gi", "0.5", "1Gi")
WORKERS = {"worker_num": 3.0, "worker_device_num": 2, "worker_memory": "8192M"}


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    return hardware.save("Five nodes", AS_READ)


@pytest.mark.parametrize(
    ("engines", "keywords", "expected", "note"),
    [
        (None, {}, Hardware(), ""),
        (None, WORKERS, Hardware(3, 2, memory="8192M"), ""),
        (6, {}, Hardware(6), ""),
        (
            6,
            WORKERS,
            Hardware(6, 1, memory="8192M"),
            "engines_number outranks worker_num, worker_d",
        ),
        (6, WORKERS | {"hardware_spec": SPEC}, AS_READ, "hardware_spec outranks worker_num"),
        (6, {"hardware_spec": json.dumps(SPEC)}, AS_READ, "hardware_spec outranks engines_number"),
        (2, {"hardware_spec": None, "worker_num": None}, Hardware(2), ""),
        (None, {"hardware_spec": {"name": "five nodes"}}, AS_READ, ""),
        (None, {"hardware_spec": '{"name": "Five nodes"}'}, AS_READ, ""),
        (None, {"hardware_spec": "Five nodes"}, AS_READ, ""),
        (None, {"hardware_spec": {"nodes": {"num_nodes": 2}}}, Hardware(2, 1, "cpu"), ""),
        (None, {"hardware_spec": {"nodes": {"gpu": {"num_gpu": 0}}}}, Hardware(1, 1, "cpu"), ""),
        (
            None,
            {"worker_device_type": "CPU", "worker_cpu_num": 1.5},
            Hardware(1, 1, "cpu", cpu="1.5"),
            "",
        ),
        (None, {"worker_mig_type": "nvidia.com/gpu", "worker_cpu_num": 0}, Hardware(), ""),
        (None, {"worker_memory": "4 gb"}, Hardware(memory="4G"), ""),
    ],
)
def test_precedence(engines, keywords, expected, note):
    choice = choose_hardware(engines, keywords)
    assert choice.hardware == expected
    assert "".join(choice.notes)[: len(note) or None] == note


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"hardware_spec": "{'nodes': {}}"}, "not JSON.*double quotes"),
        ({"hardware_spec": "[1]"}, "must have fields"),
        ({"hardware_spec": 4}, "must have fields"),
        ({"hardware_spec": {}}, "needs nodes, a name or an id"),
        ({"hardware_spec": {"nodes": object()}}, "only text, numbers and dicts"),
        ({"hardware_spec": {"node": {}}}, "write nodes"),
        (
            {"hardware_spec": {"nodes": {"gpu": {"num_gpus": 1}}}},
            r"nodes.gpu.num_gpus: .* write num_gpu",
        ),
        ({"hardware_spec": {"nodes": {"gpu": 1}}}, "gpu must have fields"),
        ({"hardware_spec": {"nodes": {"num_nodes": "many"}}}, "num_nodes must be a whole number"),
        ({"hardware_spec": {"nodes": {"num_nodes": "0"}}}, "num_nodes must be .* from 1"),
        ({"hardware_spec": {"nodes": {"gpu": {"gpu_profile": "half"}}}}, "generic, full or slice"),
        ({"hardware_spec": {"nodes": {"mem": {"size": "lots"}}}}, "mem.size must be a size"),
        ({"hardware_spec": "absent"}, "there are Five nodes"),
        ({"worker_device_num": 0.5}, "worker_device_num must be a whole number"),
        ({"worker_num": float("nan")}, "worker_num must be"),
        ({"worker_num": True}, "worker_num must be"),
        ({"worker_cpu_num": -1}, "number of cores"),
        ({"worker_device_type": "tpu"}, "choose from cpu, gpu"),
    ],
)
def test_a_malformed_wish_is_named(keywords, complaint):
    with pytest.raises(UsageError, match=complaint):
        choose_hardware(None, keywords)


def test_what_each_backend_makes_of_the_keywords():
    source = {"type": "fs", "location": {"volume": "digits", "paths": "mnist/"}}
    keywords = {"envs": {"A": 1}, "attrs": {"b": "c"}, "msd_pack_id": "d", "data_source": [source]}
    pods, slurm, local = (
        as_options(Options(), on, AS_READ, keywords) for on in ("kubernetes", "slurm", "local")
    )
    options, notes = pods
    assert (options.gpu_resource, options.gpus, notes) == ("nvidia.com/mig-1g.5gb", 2, [])
    assert (options.data, options.annotation) == (("digits:/data/digits",), ("b=c",))
    assert options.env == {"A": "1", "DATA_DIR": "/data/digits/mnist"}
    assert options.launcher_resources == {"cpu": "0.5", "memory": "1Gi"}
    assert (
        options.label == ("shoal.dev/pack=d",)
        and "podAffinity" in options.template["spec"]["affinity"]
    )
    options, notes = slurm
    assert (options.gres, options.sbatch) == ("gpu:1g.5gb:2", ("--comment=b=c", "--switches=1"))
    assert (options.workers, options.memory, notes) == (
        5,
        "6Gi",
        ["data_source, drivers: no effect on slurm"],
    )
    options, (note,) = local
    assert (options.workers, options.max_workers) == ("auto", 5)
    assert note.startswith("attrs, msd_pack_id, data_source, the MIG type, drivers: no effect")


def test_saved_specs(tmp_path, saved):
    path = tmp_path / "spec.JSON"
    path.write_text("\ufeff" + json.dumps(SPEC, indent="\t"), newline="\r\n")
    identifier = shoal("hardware-spec", "add", "big", path).stdout.strip()
    assert identifier != saved.id
    assert hardware.read_spec({"id": identifier}) == hardware.read_spec(identifier) == AS_READ
    assert "2 gpu-slice 1g.5gb" in shoal("hardware-spec", "list").stdout
    assert [shoal("hardware-spec", "delete", "big").returncode for _ in range(2)] == [0, 2]

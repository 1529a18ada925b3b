"""Which devices a replica gets, by the make that torch is built for. None of them is here."""

from pathlib import Path

import pytest
import torch

from shoal.backends import gpus
from shoal.common.job import accelerators
from shoal.common.job.accelerators import AMD, GAUDI, INTEL, NVIDIA
from shoal.distributed import devices


@pytest.fixture
def make(request, monkeypatch):
    monkeypatch.setattr(accelerators, "installed", lambda: request.param)
    return request.param


def test_the_make_follows_the_build():
    text = "cuda: Optional[str] = None\nhip: Optional[str] = {}\nxpu: Optional[str] = {}\n"
    builds = [text.format(*pair) for pair in ((None, None), ("'6.4'", None), (None, "'2025'"))]
    assert list(map(accelerators.built_for, builds)) == [NVIDIA, AMD, INTEL]
    assert all(f"\n{name}:" in Path(torch.version.__file__).read_text() for name in ("hip", "xpu"))


@pytest.mark.parametrize(
    ("make", "env", "expected"),
    [
        (NVIDIA, {}, ["0"]),
        (AMD, {}, ["0", "1"]),
        (AMD, {"CUDA_VISIBLE_DEVICES": "3"}, ["3"]),
        (AMD, {"CUDA_VISIBLE_DEVICES": "2,3", "ROCR_VISIBLE_DEVICES": "2,3"}, ["0", "1"]),
        (AMD, {"HIP_VISIBLE_DEVICES": "-1"}, []),
        (INTEL, {"ZE_AFFINITY_MASK": "1.0,1.1"}, ["1.0", "1.1"]),
        (GAUDI, {}, ["4", "5"]),
    ],
    indirect=["make"],
)
def test_devices_are_listed_and_dealt_out(make, env, expected, monkeypatch):
    answers = {"nvidia-smi": ["GPU 0: A100", "MIG 1g.5gb"], "hl-smi": ["5", "4"]}
    monkeypatch.setattr(gpus, "_ask", lambda command, _: answers.get(command[0], ["warning", "2"]))
    assert gpus.visible_gpus(env) == expected
    for chosen in (expected[-1:], []):
        assert gpus.visible_gpus(env | gpus.restricted_to(chosen)) == chosen


@pytest.mark.parametrize("make", [INTEL, GAUDI], indirect=True)
def test_a_replica_takes_only_a_device_that_it_was_given(make, monkeypatch):
    monkeypatch.setattr(devices, "_BUILT_FOR", torch.device(make.device_type))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    for given, expected in (("", None), ("1", torch.device(make.device_type))):
        monkeypatch.setenv(make.variable, given)
        assert devices.find_accelerator() == expected

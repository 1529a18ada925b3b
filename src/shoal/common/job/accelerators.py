"""The makes of accelerator, and which one the installed torch is for, without importing it."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple


class Make(NamedTuple):
    device_type: str
    variable: str
    """It lists the devices that a process may use."""
    none: str = ""
    """That variable's value for no device."""


NVIDIA = Make("cuda", "CUDA_VISIBLE_DEVICES")
AMD = Make("cuda", "HIP_VISIBLE_DEVICES", "-1")  # ROCm's torch keeps CUDA's names.
INTEL = Make("xpu", "ZE_AFFINITY_MASK")
GAUDI = Make("hpu", "HABANA_VISIBLE_MODULES")
MAKES = (NVIDIA, AMD, INTEL, GAUDI)


@functools.cache
def installed() -> Make:
    """By the build, and not the hardware: many a processor has graphics that torch cannot use."""
    if find_spec("habana_frameworks"):
        return GAUDI
    spec = find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return built_for(path.read_text() if path and path.exists() else "")


def built_for(version_file: str) -> Make:
    """From the text of torch/version.py."""
    for name, make in (("hip", AMD), ("xpu", INTEL)):
        if re.search(rf"^{name}\b[^=\n]*= *['\"]\d", version_file, re.MULTILINE):
            return make
    return NVIDIA

import gc
import signal
import sys
import textwrap
from types import SimpleNamespace

import greenlet
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import shoal
from shoal.training import start
from shoal.training.state import reach

TEST_RUNNER = ("__main__", "__channelexec__", "_pytest", "execnet", "pluggy", "xdist")


@pytest.fixture
def rejoining(tmp_path, monkeypatch):
    """Lets a test call `shoal.join` in this process, and undoes that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reach, "_seen_modules", set(sys.modules))  # The tests are not the script's.
    monkeypatch.setattr(reach, "_own_modules", [])
    monkeypatch.setattr(reach, "_FRAMEWORKS", (*reach._FRAMEWORKS, *TEST_RUNNER))
    gc.collect()
    gc.freeze()  # A loop searches the heap, and earlier tests have filled it.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield
    start._installed.close()
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def execute(rejoining, monkeypatch):
    """Runs a script as one replica in this process, and returns its variables."""

    def execute(*parts, out="out", **variables):
        monkeypatch.setenv("SHOAL_OUTPUT_DIR", out)
        imports = "import itertools, math, random, numpy as np, shoal, torch; from torch import nn"
        variables["__name__"] = "script"
        try:
            # On a stack of its own, or Shoal would search pytest's variables too.
            greenlet.greenlet(exec).switch(
                "\n".join([imports, *map(textwrap.dedent, parts)]), variables
            )
        finally:
            start._installed.close()
        return SimpleNamespace(**variables)

    return execute


@pytest.fixture
def run(rejoining):
    return shoal.join()


@pytest.fixture
def model(run):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(run.device)
    run.track(model=model)
    return model


@pytest.fixture
def data(run):
    return TensorDataset(torch.randn(29, 3), torch.randint(0, 6, (29,)))

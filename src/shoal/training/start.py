"""`shoal.join`: making this process a replica."""

import contextlib
import faulthandler
import functools
import os
import platform
import random
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal import linux
from shoal.checkpoint.archive import Archive
from shoal.checkpoint.saver import Interval, Saver
from shoal.control.messages import REPLICA_VARIABLE, STACK_SIGNAL, ReplicaConfig
from shoal.errors import UsageError
from shoal.exchange.group import Doorway
from shoal.exchange.reduce import wants_shared_memory
from shoal.job import output
from shoal.state.tracked import TrackedState
from shoal.training.custody import Custody
from shoal.training.endings import Endings
from shoal.training.link import AgentLink, Link
from shoal.training.loop import check_count
from shoal.training.member import Member
from shoal.training.outputs import Outputs
from shoal.training.run import Run

_installed = contextlib.ExitStack()
"""What the latest `join` hooked into the process. With no launcher, a process may join again."""
_launched = False


def join(*, seed: int = 0, threads: int = 1, checkpoint_every: int | str | None = "10m") -> Run:
    """Call it first: it seeds torch, NumPy and `random`, and selects deterministic kernels.

    `threads` is the number of CPU threads per replica; like the seed, it changes the bits.
    `checkpoint_every` is a number of steps or a duration; None leaves only the checkpoints at
    the end of a loop and on suspension.
    """
    global _launched
    if _launched:
        raise UsageError("shoal.join was called twice; keep the Run that it returned")
    _installed.close()
    # Taken out of the environment, so that a process that the script starts is not a replica.
    if text := os.environ.pop(REPLICA_VARIABLE, None):
        _launched = True
        config = msgspec.json.decode(text, type=ReplicaConfig)
        link: Link = AgentLink(config)
        doorway = Doorway(config.host, config.token)
        faulthandler.register(STACK_SIGNAL, 2, all_threads=False)
        link.publish(pid=os.getpid(), address=doorway.address)
        # Libraries would take these for a fixed group, and shard their data or models by them.
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
        outputs = Outputs(config.output_dir, Path(config.local_dir), link.note)
        forecast = config.rank, config.world_size
    else:
        link, doorway, forecast = Link(), None, (0, 1)
        outputs = _own_outputs(link.note)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if doorway and device.type == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES"):
        link.note("warning: a replica was given a GPU that torch cannot use, so it is on the CPU")
    saver = Saver(Archive(outputs.location), link.note)
    custody = Custody(TrackedState(device), saver, outputs, _platform(device), link.note)
    member = Member(link, custody, doorway)
    endings = Endings(member, outputs)
    endings.install()  # From here on, the job hears of an error.
    _installed.callback(endings.uninstall)
    hook = functools.partial(_on_optimizer_step, endings)
    _installed.enter_context(register_optimizer_step_pre_hook(hook))

    if doorway is None and os.environ.get("SHOAL_OUTPUT_DIR"):
        lock = output.claim(outputs.location, f"process {os.getpid()}")
        if lock is not None:
            _installed.callback(os.close, lock)
    check_count("seed", seed, 0)
    check_count("threads", threads, 1)
    wants_shared_memory()
    saver.interval = Interval.parse(checkpoint_every)
    if device.type == "cpu":  # Every micro-batch allocates a set of gradients, and frees it.
        linux.keep_freed_memory()
    _make_deterministic(int(seed), threads, device)
    return Run(member, outputs, endings, device, int(seed), forecast)


def _own_outputs(note: Callable[[str], None]) -> Outputs:
    if chosen := os.environ.get("SHOAL_OUTPUT_DIR"):
        location = output.normalize(chosen)
    else:  # A folder of its own, or running a script twice would resume the first run.
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        location = str(
            Path("shoal-output", f"{Path(sys.argv[0]).stem or 'run'}-{stamp}").absolute()
        )
    local = tempfile.mkdtemp(prefix="shoal-output-") if output.is_url(location) else location
    return Outputs(location, Path(local), note)


def _make_deterministic(seed: int, threads: int, device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # Filling every new tensor guards against reading garbage, which is a bug in any case.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(seed % 2**64)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _platform(device: torch.device) -> str:
    """What decides which kernels run, and so the bits."""
    vendor = re.search(r"vendor_id\s*: (\S+)", Path("/proc/cpuinfo").read_text())
    hardware = (
        f"{vendor[1] if vendor else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    )
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)} and {hardware}"
    return f"torch {torch.__version__} and NumPy {np.__version__} on {hardware}"


def _on_optimizer_step(endings: Endings, optimizer: Optimizer, *_: Any) -> None:
    if (loop := endings.loop) and loop.step:
        loop.step._require_outside("optimizer.step()")
        if loop.member.rank == 0:
            loop.guards.on_optimizer_step(optimizer, is_tracked=loop.state.holds(optimizer))

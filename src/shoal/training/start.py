"""`shoal.join`: making this process a replica."""

import atexit
import contextlib
import functools
import importlib
import os
import platform
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shoal.common import debug, linux
from shoal.common.job import output
from shoal.distributed.communicator import check_choices
from shoal.errors import UsageError
from shoal.training.checkpoint.saver import Interval, Saver
from shoal.training.checkpoint.store import CheckpointStore
from shoal.training.core.calls import Calls
from shoal.training.data.inputs import check_count
from shoal.training.exit_hooks import ExitHooks
from shoal.training.replica.checkpoint_manager import CheckpointManager
from shoal.training.replica.job_state import JobState
from shoal.training.replica.manager import ReplicaManager
from shoal.training.replica.origin import find_origin
from shoal.training.replica.resumption import OnEdit, check_on_edit
from shoal.training.run import Run
from shoal.training.state.tracked import TrackedState

_installed = contextlib.ExitStack()
"""What the latest `join` hooked into the process. With no launcher, a process may join again."""
_until_exit = contextlib.ExitStack()
atexit.register(_until_exit.close)
_launched = False
_run: Run | None = None
_is_provisional = False
"""An adapter has joined in the script's stead."""
_MOST_SHAPES = 1024


def join(
    *,
    seed: int = 0,
    threads: int = 1,
    checkpoint_every: int | str | None = "10m",
    on_edit: OnEdit = "refuse",
    keep_checkpoints: int = 3,
    deterministic: bool = True,
    verify_every: int | None = None,
) -> Run:
    """Call it first: it seeds torch, NumPy and `random`, and selects deterministic kernels.

    `threads` is the number of CPU threads per replica; like the seed, it changes the bits.
    `checkpoint_every` is a number of steps or a duration; None leaves only the checkpoints at
    the end of a loop and on suspension.
    `on_edit` is for a script that resumes with another learning rate or schedule than the job's:
    "refuse" stops it, "apply" goes on with the script's, and "keep" with the job's.
    `keep_checkpoints` is how many of the newest are kept, besides those that have a name.
    With `deterministic=False` any kernel may run, and the result is not repeatable.
    `verify_every` is a number of steps, at each of which the replicas check each other's results.
    """
    global _is_provisional
    if _is_provisional and _run:
        run = _run
    elif _launched:
        raise UsageError("shoal.join was called twice; keep the Run that it returned")
    else:
        run = _connect()
    _is_provisional = False
    check_count("seed", seed, 0)
    check_count("threads", threads, 1)
    check_on_edit(on_edit)
    if deterministic not in (True, False):
        raise UsageError(f"deterministic is True or False, not {deterministic!r}")
    run._calls.verification.set_up(verify_every, is_deterministic=deterministic)
    checkpoints = run._checkpoints
    checkpoints.saver.store.keep = check_count("keep_checkpoints", keep_checkpoints, 1)
    checkpoints.saver.interval, checkpoints.on_edit = Interval.parse(checkpoint_every), on_edit
    run._calls.seed, run._calls.is_deterministic = int(seed), bool(deterministic)
    _make_deterministic(int(seed), threads, run.device)
    torch.use_deterministic_algorithms(bool(deterministic))
    if not deterministic and run.rank == run._manager.shards.rank == 0:
        run._note("with deterministic=False, this job's result is not repeatable")
    return run


def join_unless_joined() -> Run:
    """For an adapter. The script may still call `join` once, to give it options."""
    global _is_provisional
    if _run:
        return _run
    run, _is_provisional = join(), True
    return run


def refuse_if_idle(cure: str) -> None:
    """For a framework that is about to train by itself."""
    if _run and not (_run._calls.count or _run._job.state.objects):
        raise UsageError(f"the script has called shoal.join, but {cure}")


def _connect() -> Run:
    global _launched, _run
    _installed.close()
    debug.log_if_debugging()
    origin = find_origin(_until_exit)
    link, outputs, device = origin.link, origin.outputs, origin.device
    _launched = origin.peer_listener is not None
    saver = Saver(CheckpointStore(outputs.location, origin.savers), link)
    job = JobState(TrackedState(device), _platform(device), link.note, origin.shards)
    checkpoints = CheckpointManager(job, saver, outputs, link)
    manager = ReplicaManager(link, job, checkpoints, origin.peer_listener)
    exit_hooks = ExitHooks(manager, outputs)
    exit_hooks.install()  # From here on, the job hears of an error.
    _installed.callback(exit_hooks.uninstall)
    before, after = (functools.partial(hook, exit_hooks) for hook in (_before_step, _after_step))
    _installed.enter_context(register_optimizer_step_pre_hook(before))
    _installed.enter_context(register_optimizer_step_post_hook(after))
    if origin.must_claim_output:
        lock = output.claim(outputs.location, f"process {os.getpid()}")
        if lock is not None:
            _installed.callback(os.close, lock)
    check_choices()
    if device.type == "cpu":  # Every micro-batch allocates a set of gradients, and frees it.
        linux.keep_freed_memory()
    _run = Run(Calls(manager, 0, device), outputs, exit_hooks, origin.forecast)
    _installed.callback(_run._calls.sharding.close)
    _installed.callback(_forget_the_run)
    return _run


def _forget_the_run() -> None:
    global _run, _is_provisional
    _run, _is_provisional = None, False


def _make_deterministic(seed: int, threads: int, device: torch.device) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Filling every new tensor guards against reading garbage, which is a bug in any case.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    _compile_by_shape_alone()
    torch.set_num_threads(threads)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    torch.manual_seed(seed % 2**64)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _compile_by_shape_alone() -> None:
    """Left to itself, `torch.compile` picks kernels by the shapes that its process has seen so
    far, and after a few shapes gives up and runs the code uncompiled."""
    dynamo = importlib.import_module("torch._dynamo")
    dynamo.config.automatic_dynamic_shapes = False
    dynamo.config.recompile_limit = dynamo.config.accumulated_recompile_limit = _MOST_SHAPES
    dynamo.config.fail_on_recompile_limit_hit = True

    def refuse_dynamic_shapes(_: object) -> None:
        if not dynamo.config.assume_static_by_default:
            raise UsageError(
                "torch.compile(dynamic=True) picks its kernels by the first shape that each "
                "process sees; leave `dynamic` out, and pad the batches to a few shapes"
            )

    dynamo.callback.on_compile_start(refuse_dynamic_shapes)


def _platform(device: torch.device) -> str:
    """What decides which kernels run, and so the bits."""
    vendor = re.search(r"vendor_id\s*: (\S+)", Path("/proc/cpuinfo").read_text())
    hardware = (
        f"{vendor[1] if vendor else platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    )
    if device.type != "cpu":
        hardware = f"{torch.get_device_module(device).get_device_name(device)} and {hardware}"
    return f"torch {torch.__version__} and NumPy {np.__version__} on {hardware}"


def _before_step(exit_hooks: ExitHooks, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if exit_hooks.driver:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        exit_hooks.driver.before_optimizer_step(optimizer, has_closure=has_closure)


def _after_step(exit_hooks: ExitHooks, optimizer: Optimizer, *_: Any) -> None:
    if exit_hooks.driver:
        exit_hooks.driver.after_optimizer_step(optimizer)

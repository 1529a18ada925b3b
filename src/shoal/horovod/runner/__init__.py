"""`horovod.run`: a function on several ranks, through `shoal horovodrun`."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shoal.common.job.launch import module_command
from shoal.common.job.store import home
from shoal.errors import ShoalError, UsageError

T = TypeVar("T")

CALL_FILE = "call"
RESULT_PREFIX = "result-"


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Returns what `func(*args, **kwargs)` returned on each rank, in the order of the ranks."""
    import cloudpickle

    if hosts is not None and hostfile is not None:
        raise UsageError("give either hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise UsageError("give either use_gloo or use_mpi, not both")
    interfaces = network_interfaces or network_interface or ()
    values = {
        "num-proc": np or num_proc,
        "min-np": min_np or min_num_proc,
        "max-np": max_np or max_num_proc,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "network-interfaces": (interfaces if isinstance(interfaces, str) else ",".join(interfaces))
        or None,
    }
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    if cooldown_range:
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="horovod-run-", dir=home()) as folder:
        with Path(folder, CALL_FILE).open("wb") as file:
            pickle.dump([os.path.abspath(entry) for entry in sys.path], file)  # noqa: PTH100
            cloudpickle.dump((func, args, kwargs or {}), file)
        python, *task = module_command(f"{__name__}.task", folder)
        _launch(module_command("shoal", "horovodrun", *flags, executable or python, *task))
        results = Path(folder).glob(f"{RESULT_PREFIX}*")
        by_rank = sorted(results, key=lambda path: int(path.name.removeprefix(RESULT_PREFIX)))
        return [pickle.loads(path.read_bytes()) for path in by_rank]


def _launch(command: list[str]) -> None:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as launcher:
        try:
            status = launcher.wait()
        except BaseException:  # A notebook's interrupt reaches only this process.
            launcher.terminate()
            launcher.wait()
            raise
    if status:
        kind = UsageError if status == 2 else ShoalError
        raise kind(f"horovodrun exited with status {status}; it has printed the cause")

"""What torchrun does for its processes beyond their ranks: arguments, variables and log files."""

import argparse
import contextlib
import signal
import socket
import string
import sys
from collections import Counter
from pathlib import Path

from shoal.backends import gpus
from shoal.common.control.messages import Output, Placement
from shoal.common.job.spec import JobSpec
from shoal.compat.rendezvous import RendezvousDiscovery
from shoal.compat.torchrun.flags import Streams
from shoal.controlplane.agent.launch_style import LaunchStyle

_BITS = {"out": 1, "err": 2}


class TorchrunLaunchStyle(LaunchStyle):
    def __init__(self, options: argparse.Namespace, discovery: RendezvousDiscovery) -> None:
        self._options, self._discovery = options, discovery
        self.stop_signals = (*options.signals_to_handle, signal.SIGUSR1)
        self.grace = options.shutdown_timeout
        self._devices = gpus.visible_gpus() if options.virtual_local_rank else []
        self._starts: Counter[int] = Counter()

    def prepare(
        self, spec: JobSpec, slot: int, placement: Placement, env: dict[str, str]
    ) -> tuple[str, ...]:
        options = self._options
        self._starts[slot] += 1
        with contextlib.suppress(OSError):
            self._log_folder(slot).mkdir(parents=True, exist_ok=True)
            env["TORCHELASTIC_ERROR_FILE"] = str(self._log_folder(slot) / "error.json")
        env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if placement.master:
            env["ROLE_NAME"] = options.role
            is_static = options.rdzv_backend == "static" and not options.standalone
            if (
                is_static
                and options.master_port
                and not (spec.spans_hosts or options.rdzv_endpoint)
            ):
                env["MASTER_PORT"] = str(options.master_port)
        if options.virtual_local_rank:
            env |= gpus.restricted_to(self._devices[slot : slot + 1])
            env["LOCAL_RANK"] = "0"
        if not options.legacy or options.use_env:
            return spec.command
        script_ends = len(spec.command) - len(options.command) + 1
        return (*spec.command[:script_ends], f"--local-rank={slot}", *spec.command[script_ends:])

    def show(self, slot: int, rank: int, output: Output) -> None:
        options, name = self._options, f"std{output.stream}"
        self._discovery.reflect(output)
        is_teed = _covers(options.tee, slot, output)
        is_filed = is_teed or _covers(options.redirects, slot, output)
        prefix = self._prefix(slot, rank) if is_teed else ""
        lines = [f"{prefix}{line}\n" for line in output.text.split("\n")]
        if is_filed:
            _append(self._log_folder(slot) / f"{name}.log", f"{output.text}\n")
        if (is_filed and not is_teed) or slot not in (options.local_ranks_filter or [slot]):
            return
        words = getattr(options, f"duplicate_{name}_filters")
        if matching := [line for line in lines if any(word in line for word in words)]:
            _append(self._log_folder(slot).parent / f"filtered_{name}.log", "".join(matching))
        with contextlib.suppress(OSError):  # The terminal is gone, and the job need not be.
            print("".join(lines), end="", file=getattr(sys, name), flush=True)

    def _prefix(self, slot: int, rank: int) -> str:
        template = self._options.log_line_prefix_template or "[${role_name}${local_rank}]:"
        return string.Template(template).safe_substitute(
            role_name=self._options.role, local_rank=slot, rank=rank, hostname=socket.gethostname()
        )

    def _log_folder(self, slot: int) -> Path:
        folder, chosen = self._discovery.folder, self._options.log_dir
        root = Path(chosen).absolute() if chosen else folder.path / "torchrun"
        node = f"{folder.name}_{self._discovery.config.attempt % 16**8:08x}"
        return root / node / f"attempt_{self._starts[slot] - 1}" / str(slot)


def _covers(streams: Streams, slot: int, output: Output) -> bool:
    chosen = streams.get(slot, 0) if isinstance(streams, dict) else streams
    return bool(chosen & _BITS[output.stream])


def _append(path: Path, text: str) -> None:
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(text)

"""Running and ending the processes that the benchmark starts."""

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 180


class BenchmarkError(Exception):
    """A contender failed or hung, so a measure has no result."""


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The same for every contender: one thread, no GPU, loopback only."""
    return {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        **extra,
    }


def program(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.programs.{name}", *map(str, arguments)]


def run(command: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    """Run a command to its end and return its standard output."""
    try:
        return subprocess.run(
            command,
            cwd=ROOT,
            env=environment(env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(
            f"`{shlex.join(command)}` exited with {error.returncode}:\n{error.stderr}"
        ) from error
    except subprocess.TimeoutExpired as error:
        raise BenchmarkError(f"`{shlex.join(command)}` hung") from error


def kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """By descent, not by process group, since torchrun gives its workers groups of their own."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])

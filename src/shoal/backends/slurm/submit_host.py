"""python -m shoal.backends.slurm.submit_host

Calls sbatch on a login node for a compute node that may not. The job's environment and script go
by standard input, so sbatch gets them as it did at submission, and no other user sees them.
"""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from shoal.backends.hosts import explain_failure, remote_command
from shoal.backends.slurm import commands
from shoal.backends.slurm.commands import BusyError, QueueFullError
from shoal.backends.ssh import over_ssh
from shoal.errors import ShoalError, UsageError

_TIMEOUT = commands.TIMEOUT + 30
_ERRORS = {kind.__name__: kind for kind in (BusyError, QueueFullError, UsageError)}


class _Request(Struct):
    options: list[bytes]
    script: bytes
    env: dict[bytes, bytes]
    cwd: bytes


class _Answer(Struct):
    text: str
    error: str = ""


def sbatch(host: str, options: Sequence[str], script: str, env: Mapping[str, str], cwd: str) -> str:
    """As `commands.call`. A host that is out of reach is as a controller that is."""
    raw = {os.fsencode(name): os.fsencode(text) for name, text in env.items()}
    request = _Request([*map(os.fsencode, options)], os.fsencode(script), raw, os.fsencode(cwd))
    try:
        result = subprocess.run(
            over_ssh(host, remote_command(__name__)),
            input=msgspec.json.encode(request),
            capture_output=True,
            timeout=_TIMEOUT,
            start_new_session=True,
        )
        # A login script may have printed something first.
        answer = msgspec.json.decode(result.stdout.strip().rpartition(b"\n")[2], type=_Answer)
    except subprocess.TimeoutExpired:
        raise BusyError(f"ssh {host}: no answer in {_TIMEOUT:g} s") from None
    except OSError as error:
        raise UsageError(f"ssh {host}: {error}") from error
    except msgspec.DecodeError:
        said = explain_failure(result.returncode, result.stderr)
        raise BusyError(f"ssh {host}: {said}") from None
    if answer.error:
        raise _ERRORS[answer.error](answer.text)
    return answer.text


def _serve(request: _Request) -> _Answer:
    env = {os.fsdecode(name): os.fsdecode(text) for name, text in request.env.items()}
    script, cwd = os.fsdecode(request.script), os.fsdecode(request.cwd)
    try:
        options = map(os.fsdecode, request.options)
        return _Answer(commands.call("sbatch", *options, script=script, env=env, cwd=cwd))
    except ShoalError as error:
        return _Answer(str(error), type(error).__name__)


if __name__ == "__main__":
    _answer = _serve(msgspec.json.decode(sys.stdin.buffer.read(), type=_Request))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(_answer))

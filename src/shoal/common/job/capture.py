"""Running a user's program for its output, within limits."""

import os
import selectors
import subprocess
import time
from collections.abc import Mapping

_ERRORS_KEPT = 4096


def capture(
    command: list[str], env: Mapping[str, str], cwd: str, timeout: float, limit: int
) -> "subprocess.CompletedProcess[bytes]":
    """A program whose output passes `limit` bytes is ended there, with status 0."""
    deadline, pipe = time.monotonic() + timeout, subprocess.PIPE
    with (
        subprocess.Popen(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        assert process.stdout and process.stderr
        output, errors = bytearray(), bytearray()
        selector.register(process.stdout, selectors.EVENT_READ, output)
        selector.register(process.stderr, selectors.EVENT_READ, errors)
        try:
            while selector.get_map() and len(output) <= limit:
                if (left := deadline - time.monotonic()) <= 0:
                    raise subprocess.TimeoutExpired(command, timeout)
                for key, _ in selector.select(left):
                    if data := os.read(key.fd, 1 << 16):
                        key.data.extend(data)
                    else:
                        selector.unregister(key.fileobj)
                del errors[:-_ERRORS_KEPT]
            status = 0 if len(output) > limit else process.wait(deadline - time.monotonic())
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, status, bytes(output), bytes(errors))

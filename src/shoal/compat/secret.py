"""The token of a job whose workers are started by hand, and so cannot be handed one."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job.store import home
from shoal.errors import UsageError

_SHORTEST = 16


def secret_file() -> Path:
    return home() / "secret"


def token_for(rendezvous_id: str) -> str:
    source, secret = TOKEN_VARIABLE, os.environb.get(TOKEN_VARIABLE.encode(), b"").strip()
    if not secret:
        source, secret = str(secret_file()), _own_secret()
    if len(secret) < _SHORTEST:
        raise UsageError(
            f"{source} is too short to be a secret; use at least {_SHORTEST} characters, as from "
            "`openssl rand -hex 32`"
        )
    return hmac.new(secret, os.fsencode(rendezvous_id), "sha256").hexdigest()


def _own_secret() -> bytes:
    path = secret_file()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(f"{secrets.token_hex(32)}\n".encode())
            with contextlib.suppress(FileExistsError):  # Another node of this home was quicker.
                os.link(draft.name, path)
    with contextlib.suppress(OSError):  # A copy from another node has the umask's mode.
        path.chmod(0o600)
    return path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()

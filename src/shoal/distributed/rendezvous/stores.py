"""Where the rank 0 of another launcher pins its invitation for the others to read."""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
import socket
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job.store import home
from shoal.common.network import EVERY_INTERFACE, LOOPBACK, callers, listen
from shoal.common.spawn import hooks
from shoal.errors import UsageError

_HOSTFILE_VARIABLES = ("OMPI_MCA_orte_default_hostfile", "I_MPI_HYDRA_HOST_FILE", "HYDRA_HOST_FILE")
_OPEN_MPIS_RANDOM_KEY = "OMPI_MCA_orte_precondition_transports"
_RUN_IDENTITY = (
    *("PMIX_NAMESPACE", _OPEN_MPIS_RANDOM_KEY, "I_MPI_HYDRA_UUID"),
    *("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
)


class TorchStore:
    """In torchrun's store."""

    cure = "it left no word in torchrun's store"
    _KEY = "shoal/invitation"

    def __init__(
        self, rank: int, size: int, cleanup: contextlib.ExitStack, *, is_one_host: bool
    ) -> None:
        self._cleanup, self._is_one_host = cleanup, is_one_host
        if is_one_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            hooks.bind_stores(TCPStore, LOOPBACK, is_local=True)  # Rank 0 is the store's server.
        self._store = next(rendezvous("env://", rank, size))[0]

    def write(self, invitation: bytes) -> None:
        if self._is_one_host:  # Any user can read the store, so it only names a private file.
            fd, path = tempfile.mkstemp(prefix="shoal-invitation-")
            self._cleanup.callback(Path(path).unlink, missing_ok=True)
            with os.fdopen(fd, "wb") as file:
                file.write(invitation)
            invitation = os.fsencode(path)
        self._store.set(self._KEY, invitation.decode())

    def read(self) -> bytes:
        entry = bytes(self._store.get(self._KEY))
        if not self._is_one_host:
            return entry
        path = Path(os.fsdecode(entry))
        return path.read_bytes() if path.stat().st_uid == os.getuid() else b""

    def make_proof(self, rank: int) -> str:
        """A secret of one rank's, by which rank 0 knows it. The store gets only its digest."""
        proof = secrets.token_hex(32)
        self._store.set(f"shoal/proof/{rank}", _digest(proof.encode()))
        return proof

    def is_proof(self, rank: int, proof: str) -> bool:
        key, digest = f"shoal/proof/{rank}", _digest(proof.encode()).encode()
        return bool(self._store.check([key]) and self._store.get(key) == digest)


class FileStore:
    """In SHOAL_HOME, under a name of the run's own: two of one command must not swap ranks."""

    def __init__(self, launcher: str, size: int, cleanup: contextlib.ExitStack) -> None:
        step = os.environ.get("SLURM_STEP_ID") if launcher == "srun" else None
        mpiexec = _address_of_mpiexec() if launcher == "mpiexec" else None
        identity = (*map(os.environ.get, _RUN_IDENTITY), step, mpiexec, size, sys.argv)
        self._path = home() / "meetings" / _digest(ascii(identity).encode())
        self._cleanup = cleanup
        self.cure = f"it left no word in {home()}; set SHOAL_HOME to a folder that all hosts share"

    def write(self, invitation: bytes) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.write_bytes(invitation)
        self._cleanup.callback(self._path.unlink, missing_ok=True)

    def read(self) -> bytes:
        # Listing the folder makes a network file system forget that the file was absent.
        found = [path for path in self._path.parent.iterdir() if path == self._path]
        return found[0].read_bytes() if found else b""


class PodStore:
    """On a port of an MPIJob's first pod, since its pods share no folder."""

    _PORT = 7464
    _TIMEOUT = 2.0

    def __init__(self, job: str, cleanup: contextlib.ExitStack) -> None:
        self._hosts, self._cleanup = (f"{job}-worker-0.{job}", f"{job}-launcher.{job}"), cleanup
        self.cure = f"nothing answers at {self._hosts[0]}:{self._PORT}, where rank 0 should be"

    @staticmethod
    def shared_token() -> str:
        """From a secret that all the job's pods have, since anybody can read this store."""
        mounts = sorted(Path(part.mountpoint) for part in psutil.disk_partitions(all=True))
        for folder in (Path.home() / ".ssh", *mounts):  # sshAuthMountPath may be any folder.
            with contextlib.suppress(OSError):
                return _digest((folder / "id_rsa").read_bytes())
        if key := os.environ.get(_OPEN_MPIS_RANDOM_KEY):
            return _digest(key.encode())
        raise UsageError(
            "the ranks of this MPIJob share no secret, since this pod cannot read the job's ssh "
            f"key; give them all the same random {TOKEN_VARIABLE}, as with `mpirun -x`"
        )

    @classmethod
    def if_in_a_pod(cls, cleanup: contextlib.ExitStack) -> "PodStore | None":
        found = re.fullmatch(r"([^.]+)-(worker-\d+|launcher)(\..*)?", socket.gethostname())
        is_an_mpi_job = "/etc/mpi/hostfile" in map(os.environ.get, _HOSTFILE_VARIABLES)
        return cls(found[1], cleanup) if found and is_an_mpi_job else None

    def write(self, invitation: bytes) -> None:
        listener = listen(EVERY_INTERFACE, self._PORT)
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

        def hand_out() -> None:
            with listener:
                for caller in callers(listener):
                    with caller, contextlib.suppress(OSError):
                        caller.sendall(invitation)

        threading.Thread(target=hand_out, daemon=True).start()

    def read(self) -> bytes:
        for host in self._hosts:
            with (
                contextlib.suppress(OSError),
                socket.create_connection((host, self._PORT), self._TIMEOUT) as connection,
            ):
                return connection.makefile("rb").read(1 << 16)
        return b""


Store = TorchStore | FileStore | PodStore


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _address_of_mpiexec() -> str | None:
    """No variable tells MPICH's runs apart, but each host's proxy is told whom to call."""
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            for flag, value in itertools.pairwise(ancestor.cmdline()):
                if flag == "--control-port":
                    return value
    return None

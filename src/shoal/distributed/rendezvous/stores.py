"""Where the rank 0 of another launcher pins its invitation for the others to read."""

import contextlib
import hashlib
import itertools
import os
import re
import socket
import sys
import tempfile
import threading
from pathlib import Path

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shoal.common.job.store import home
from shoal.common.network import EVERY_INTERFACE, LOOPBACK
from shoal.common.spawn import hooks

_HOSTFILE_VARIABLES = ("OMPI_MCA_orte_default_hostfile", "I_MPI_HYDRA_HOST_FILE", "HYDRA_HOST_FILE")
_RUN_IDENTITY = (
    *("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "I_MPI_HYDRA_UUID"),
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


class FileStore:
    """In SHOAL_HOME, under a name of the run's own: two of one command must not swap ranks."""

    def __init__(self, launcher: str, size: int, cleanup: contextlib.ExitStack) -> None:
        step = os.environ.get("SLURM_STEP_ID") if launcher == "srun" else None
        mpiexec = _address_of_mpiexec() if launcher == "mpiexec" else None
        identity = (*map(os.environ.get, _RUN_IDENTITY), step, mpiexec, size, sys.argv)
        self._path = home() / "meetings" / hashlib.sha256(ascii(identity).encode()).hexdigest()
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
        self.token = ""
        """From the job's ssh key, which all its pods have, so that none has to travel."""
        with contextlib.suppress(OSError):
            self.token = hashlib.sha256((Path.home() / ".ssh/id_rsa").read_bytes()).hexdigest()

    @classmethod
    def if_in_a_pod(cls, cleanup: contextlib.ExitStack) -> "PodStore | None":
        found = re.fullmatch(r"([^.]+)-(worker-\d+|launcher)(\..*)?", socket.gethostname())
        is_an_mpi_job = "/etc/mpi/hostfile" in map(os.environ.get, _HOSTFILE_VARIABLES)
        return cls(found[1], cleanup) if found and is_an_mpi_job else None

    def write(self, invitation: bytes) -> None:
        listener = socket.create_server((EVERY_INTERFACE, self._PORT), backlog=socket.SOMAXCONN)
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

        def hand_out() -> None:
            with contextlib.suppress(OSError), listener:
                while True:
                    caller, _ = listener.accept()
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


def _address_of_mpiexec() -> str | None:
    """No variable tells MPICH's runs apart, but each host's proxy is told whom to call."""
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            for flag, value in itertools.pairwise(ancestor.cmdline()):
                if flag == "--control-port":
                    return value
    return None

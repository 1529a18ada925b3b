"""Where an agent looks for its job's coordinator."""

import contextlib
import tempfile
from pathlib import Path
from typing import Protocol

from shoal.common.control.messages import AgentConfig, Heartbeat, Note, Shutdown, Welcome
from shoal.common.job.launch import Failover
from shoal.common.job.lease import FolderLease
from shoal.common.job.store import JobFolder, fingerprint, home
from shoal.common.network import Address
from shoal.errors import ShoalError


class Discovery(Protocol):
    config: AgentConfig

    @property
    def default_output(self) -> Path: ...

    def look(self, absent_for: float) -> tuple[Address, ...] | Shutdown:
        """Addresses to try now. It may block, and start a coordinator if there is none."""

    def on_failure(self, address: Address, error: OSError) -> Shutdown | None:
        """Returns a shutdown if trying again is pointless."""

    def on_message(self, message: Welcome | Heartbeat | Note | Shutdown) -> None: ...


class FolderDiscovery:
    """That of a worker which a backend started."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self._folder = JobFolder(Path(config.folder))
        self._sees_the_folder = self._is_this_job()
        self.failover = Failover(
            self._folder, FolderLease(self._folder), config.spec.liveness_timeout
        )

    @property
    def default_output(self) -> Path:
        if self._sees_the_folder:
            return self._folder.output
        private = home() / "unshared"
        with contextlib.suppress(OSError):  # Whoever writes there will say what is wrong.
            private.mkdir(parents=True, exist_ok=True)
            private.chmod(0o700)
        # Named after the job's token too, or a later job of this name would resume from it.
        return private / f"{self.config.spec.name}-{fingerprint(self.config.token)}"

    def keep_payload(self, data: bytes) -> Path:
        """Returns where it is on this host."""
        if self._sees_the_folder:
            return self._folder.payload
        with tempfile.NamedTemporaryFile(dir=self.default_output.parent, delete=False) as draft:
            draft.write(data)
        return Path(draft.name).replace(self.default_output.with_suffix(".payload"))

    def look(self, absent_for: float) -> tuple[Address, ...] | Shutdown:
        if not self._sees_the_folder:
            if absent_for > self.config.spec.step_timeout:
                return Shutdown("has been without a coordinator for too long")
            return self.config.addresses
        with contextlib.suppress(OSError):
            term = self._folder.read_term()
            if term is None or term.ended or not self._is_this_job():
                return Shutdown("has outlived its job")
            if self.failover.is_hopeless:
                return Shutdown("cannot start a coordinator")
            if not self.config.spec.container:  # Then a process outside it does that.
                self.failover.consider(term)
            return term.addresses
        return ()

    def on_failure(self, address: Address, error: OSError) -> Shutdown | None:
        return None

    def on_message(self, message: Welcome | Heartbeat | Note | Shutdown) -> None:
        if isinstance(message, Welcome):
            self.failover.on_contact()

    def _is_this_job(self) -> bool:
        try:
            return self._folder.read_record().token == self.config.token
        except ShoalError:
            return False

"""How workers that are started by hand, each with the same command, come to form one job."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from shoal.client.folder_job import FolderJob
from shoal.common import network
from shoal.common.control import wire
from shoal.common.control.messages import AgentConfig, Heartbeat, Note, Output, Shutdown, Welcome
from shoal.common.control.wire import TOKEN_VARIABLE
from shoal.common.job import output
from shoal.common.job.launch import Failover, first_term, start_coordinator
from shoal.common.job.lease import FolderLease, Lease, open_etcd
from shoal.common.job.status import JobStatus, State
from shoal.common.job.store import FORMAT, JobFolder, JobRecord
from shoal.common.job.term import Term
from shoal.common.network import Address, format_address
from shoal.compat.mirror import Mirror
from shoal.compat.secret import secret_file
from shoal.errors import ShoalError, UsageError

_QUIET_FOR = 2.0


class RendezvousDiscovery:
    """Finds the job at its rendezvous, or creates it. The name in `config` is only a proposal."""

    def __init__(self, config: AgentConfig, *, is_host: bool, say: Callable[[str], None]) -> None:
        assert config.spec.rendezvous is not None
        self.config, self._rendezvous = config, config.spec.rendezvous
        self._is_host, self._say = is_host, say
        self._lease = open_etcd(config.spec)
        self._job: JobFolder | None = None
        self._failover: Failover | None = None
        self._mirror: Mirror | None = None
        self._last_known: tuple[Address, ...] = ()
        self._has_met = self._has_looked = self._is_waiting = False
        self._trouble = ""
        if not self._rendezvous.etcd:
            self._trouble = (
                f"no coordinator answers at {format_address(self._rendezvous.endpoint)}; check the "
                "port, and --rdzv-backend"
            )
        self._term = 0

    @property
    def folder(self) -> JobFolder:
        assert self._job is not None
        return self._job

    @property
    def default_output(self) -> Path:
        return self.folder.output

    def look(self, absent_for: float) -> tuple[Address, ...] | Shutdown:
        if self._job and not self._job.exists():
            return Shutdown("belongs to a job that was deleted")
        try:
            found = self._look()
        except OSError as error:
            found, self._trouble = self._last_known, str(error)
        if not self._has_met and absent_for > self._rendezvous.join_timeout:
            return Shutdown(f"found no job within join_timeout: {self._trouble}")
        if self._trouble and absent_for > _QUIET_FOR and not self._is_waiting:
            self._is_waiting = True
            self._complain()
        return found

    def on_failure(self, address: Address, error: OSError) -> Shutdown | None:
        where, is_locked_out = format_address(address), self._is_host and self._job is None
        if (address == self._rendezvous.endpoint and not is_locked_out) or self._rendezvous.etcd:
            self._trouble = f"the coordinator at {where} is not there ({network.explain(error)})"
        if isinstance(error, wire.TokenError) and not self._has_met and not self._is_own_job():
            cure = f"Copy {secret_file()} from the job's first node, or set"
            return Shutdown(
                f"was not let in at {where}: its --rdzv-id or its secret differs from the job's. "
                f"{'Set' if os.environ.get(TOKEN_VARIABLE) else cure} {TOKEN_VARIABLE} alike on all"
            )
        return None

    def on_message(self, message: Welcome | Heartbeat | Note | Shutdown) -> None:
        if isinstance(message, Welcome):
            self._on_welcome(message)
            return
        self._is_waiting, self._trouble = False, ""
        if not isinstance(message, Shutdown) or message.status:
            self.reflect(message)
        if isinstance(message, Note):
            self._say(message.text)

    def reflect(self, message: Heartbeat | Note | Output | Shutdown) -> None:
        if self._mirror:
            self._mirror.reflect(message)

    def _on_welcome(self, welcome: Welcome) -> None:
        is_new = not self._has_met or welcome.term.job != self.config.spec.name
        self._adopt(welcome.term, is_mirror=True)
        is_original = self.folder.read_record().copy == welcome.copy
        self._mirror = None if is_original else Mirror(self.folder, welcome, self.config.attempt)
        if is_new:
            self._say(f"this node is worker-{welcome.index} of job {welcome.term.job}")
        elif welcome.term.number != self._term:
            self._say("the coordinator was lost, and a new one took over")
        self._has_met, self._term = True, welcome.term.number
        self._last_known = welcome.term.addresses
        if self._failover:
            self._failover.on_contact()

    def _look(self) -> tuple[Address, ...] | Shutdown:
        if self._job is None and self._lease:
            self._join_or_create_in(self._lease)
        elif self._job is None:
            self._join_or_create()
        endpoint = () if self._rendezvous.etcd else (self._rendezvous.endpoint,)
        if not (self._lease and self._failover):
            return (*endpoint, *self._last_known)
        term = self._lease.read()
        if term is None or term.ended or term.job != self.folder.name:
            return self._final_shutdown()
        if self._failover.is_hopeless:
            return Shutdown(f"cannot start a coordinator; see {self.folder.daemon_log}")
        self._failover.consider(term)
        return (*endpoint, *term.addresses) if self.config.spec.spans_hosts else term.addresses

    def _join_or_create_in(self, etcd: Lease) -> None:
        term = etcd.read()
        if term and not term.ended:
            self._adopt(term, is_mirror=True)
        else:
            first = first_term(self.config.spec.name, term.number + 1 if term else 0, 0)
            if etcd.claim(first):
                self._create(first, None)

    def _join_or_create(self) -> None:
        spec = self.config.spec
        if not self._has_looked and spec.spans_hosts:
            self._has_looked = True
            for folder in filter(self._is_ours, JobFolder.all()):
                self._adopt(Term(0, folder.name), is_mirror=False)
                return
        if not self._is_host:
            return
        # Whoever gets the port creates the job. Anyone else on this host joins as others do.
        port = self._rendezvous.endpoint[1]
        try:
            listener = network.listen(spec.coordinator_host(), port)
        except PermissionError:
            raise UsageError(
                f"only root may listen on port {port}; choose one above 1023"
            ) from None
        except OSError:
            self._trouble = f"another program holds port {port} here; choose another port"
            return
        with listener:
            self._create(
                replace(first_term(spec.name, 0, 0), port=listener.getsockname()[1]), listener
            )

    def _is_ours(self, folder: JobFolder) -> bool:
        """A job that lives, or one that all its hosts dropped and this same command continues."""
        with contextlib.suppress(ShoalError):
            if folder.read_status().status.is_active:
                record = folder.read_record()
                theirs, ours = record.spec, self.config.spec
                if record.token != self.config.token or record.is_mirror or not theirs.rendezvous:
                    return False
                is_rerun = (theirs.command, theirs.output_dir) == (ours.command, ours.output_dir)
                return theirs.rendezvous.endpoint == self._rendezvous.endpoint and (
                    is_rerun or FolderJob(folder).stored_status().status.is_active
                )
        return False

    def _create(self, term: Term, listener: socket.socket | None) -> None:
        spec = self.config.spec
        lock = output.claim(spec.output_dir, spec.lock_owner) if spec.output_dir else None
        locks = [] if lock is None else [lock]
        self._adopt(term, is_mirror=False)
        has_started = start_coordinator(self.folder, term, locks=locks, listener=listener)
        for held in locks:
            os.close(held)
        if not has_started and not self._rendezvous.etcd:
            raise UsageError(f"the coordinator did not start; see {self.folder.daemon_log}")

    def _adopt(self, term: Term, *, is_mirror: bool) -> None:
        """Take the job's name, and make it a folder if this host does not see one."""
        if self._job and self._job.name == term.job:
            return
        spec, folder = replace(self.config.spec, name=term.job), JobFolder.named(term.job)
        record = JobRecord(FORMAT, spec, self.config.token, dict(os.environb), is_mirror=is_mirror)
        if not folder.exists():
            folder.create(record, JobStatus.first(spec, str(folder.output)), term)
        self._job, self.config = folder, replace(self.config, spec=spec, folder=str(folder.path))
        if not self._rendezvous.etcd:
            self._lease = None if folder.read_record().is_mirror else FolderLease(folder)
        timeout = spec.liveness_timeout
        self._failover = Failover(folder, self._lease, timeout) if self._lease else None

    def _is_own_job(self) -> bool:
        return self._job is not None and not self._job.read_record().is_mirror

    def _final_shutdown(self) -> Shutdown:
        status = self.folder.read_status()
        if status.status.is_active:
            return Shutdown("was out of reach when its job ended")
        return Shutdown(exit_code=status.exit_code or 0, status=status)

    def _complain(self) -> None:
        text = f"waiting, since {self._trouble}"
        if self._has_met and not self._failover:
            text += (
                ". With no etcd and no shared SHOAL_HOME, only that host can bring it back: run "
                "the same command there. Meanwhile the replicas keep their state"
            )
        self._say(text)
        if self._mirror:
            status = self.folder.read_status()
            self.reflect(Heartbeat(replace(status, status=State.PENDING, message=text)))

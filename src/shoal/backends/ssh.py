"""Hosts that the system's `ssh` reaches, with the user's own keys and configuration."""

import contextlib
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from shoal.backends.hosts import HostsBackend, explain_failure, remote_command
from shoal.common import archive, network
from shoal.common.checkpoint_format import layout
from shoal.common.control.messages import ARRIVED, AgentConfig, Dispatch
from shoal.common.job import output
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder, JobRecord
from shoal.errors import ShoalError, UsageError

_SSH_FAILED = 255
_STATE = (f"{layout.FOLDER}/", layout.HOROVOD_COMMIT)


class SshBackend(HostsBackend):
    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        if not record.spec.hosts and not record.spec.discovery_script:
            raise UsageError("--on ssh needs --hosts, --hostfile or --host-discovery-script")
        if not shutil.which("ssh"):
            raise UsageError("--on ssh needs the ssh command; install an OpenSSH client")
        super().check(record, workers)

    @classmethod
    def has_gpus(cls, spec: JobSpec) -> bool:
        if not spec.hosts:
            return True
        command = over_ssh(spec.hosts[0].name, remote_command("shoal.backends.gpus"))
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        return answer.returncode == _SSH_FAILED or b"GPU " in answer.stdout

    @classmethod
    def fetch_output(cls, folder: JobFolder, status: JobStatus) -> None:
        marker = folder.path / f"fetched-{status.ended_at}"
        is_shared = status.leader_shares_output and not status.unshared_leaders
        if is_shared or output.is_url(status.output_dir) or marker.exists():
            return
        target, is_whole = Path(status.output_dir), True
        if status.leader_node and not status.leader_shares_output:
            _fetch(folder, status.leader_node, target, lambda _: True)
        for host in (host for host in status.unshared_leaders if host != status.leader_node):
            try:
                _fetch(folder, host, target, lambda place: not _is_outdated(target, place))
            except ShoalError as error:  # The job may well have gone on because that host died.
                print(f"shoal: an earlier leader's files are left out: {error}", file=sys.stderr)
                is_whole = False
        if status.ended_at and is_whole:
            marker.touch()

    def command_for(self, host: str, command: Sequence[str]) -> list[str]:
        conventions = self._spec.conventions
        # horovodrun and ddlrun need no sshd on the host where they run.
        if conventions.tool and network.is_this_host(host):
            return list(command)
        return over_ssh(host, command, conventions.ssh_options)


def _fetch(folder: JobFolder, host: str, target: Path, is_wanted: Callable[[Path], bool]) -> None:
    record = folder.read_record()
    config = AgentConfig(record.spec, str(folder.path), record.token, 0, 0, ())
    fetch = remote_command("shoal.controlplane.agent.remote", "fetch")
    command = over_ssh(host, fetch, record.spec.conventions.ssh_options)
    home = {name: text for name, text in record.environment.items() if name == b"SHOAL_HOME"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as ssh:
        assert ssh.stdin and ssh.stdout and ssh.stderr
        with contextlib.suppress(BrokenPipeError), ssh.stdin:
            ssh.stdin.write(msgspec.msgpack.encode(Dispatch(config, home)))
        if not any(line.endswith(ARRIVED) for line in ssh.stdout):
            said = explain_failure(ssh.wait(), ssh.stderr.read())
            raise ShoalError(f"the results are on {host}, out of reach: {said}")
        trouble = ""
        try:
            archive.extract(ssh.stdout, target, is_wanted)
        except tarfile.TarError as error:
            trouble = str(error)
        except OSError as error:
            raise ShoalError(f"cannot copy the results from {host}: {error}") from error
        # An archive that is cut between two files reads as if it were whole.
        _, complaints = ssh.stdout.read(), ssh.stderr.read()
        if status := ssh.wait():
            trouble = explain_failure(status, complaints)
        if trouble:
            raise ShoalError(f"the results on {host} came only in part: {trouble}")


def _is_outdated(target: Path, place: Path) -> bool:
    """An earlier leader's checkpoints are, and so is any file that a later one has too."""
    return str(place).startswith(_STATE) or (target / place).exists()


def over_ssh(host: str, command: Sequence[str], chosen: Sequence[str] = ()) -> list[str]:
    # Nobody is there to answer a prompt.
    options = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
    return ["ssh", *options, *chosen, "--", host, shlex.join(command)]

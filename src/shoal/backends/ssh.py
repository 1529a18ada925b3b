"""Hosts that the system's `ssh` reaches, with the user's own keys and configuration."""

import contextlib
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from shoal.backends.hosts import HostsBackend, explain_failure, remote_command
from shoal.common import network
from shoal.common.control.messages import ARRIVED, AgentConfig, Dispatch
from shoal.common.job import output
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import JobStatus
from shoal.common.job.store import JobFolder, JobRecord
from shoal.errors import ShoalError, UsageError

_SSH_FAILED = 255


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
        command = over_ssh(spec.hosts[0].name, ["nvidia-smi", "-L"])
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        return answer.returncode == _SSH_FAILED or b"GPU " in answer.stdout

    @classmethod
    def fetch_output(cls, folder: JobFolder, status: JobStatus) -> None:
        record, target = folder.read_record(), Path(status.output_dir)
        marker = folder.path / f"fetched-{status.ended_at}"
        is_shared = status.leader_shares_output or output.is_url(status.output_dir)
        if is_shared or not status.leader_node or marker.exists():
            return
        config = AgentConfig(record.spec, str(folder.path), record.token, 0, 0, ())
        fetch = remote_command("shoal.controlplane.agent.remote", "fetch")
        command = over_ssh(status.leader_node, fetch, record.spec.habits.ssh_options)
        home = {name: text for name, text in record.environment.items() if name == b"SHOAL_HOME"}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as ssh:
            assert ssh.stdin and ssh.stdout and ssh.stderr
            with contextlib.suppress(BrokenPipeError), ssh.stdin:
                ssh.stdin.write(msgspec.msgpack.encode(Dispatch(config, home)))
            if not any(line.endswith(ARRIVED) for line in ssh.stdout):
                said = explain_failure(ssh.wait(), ssh.stderr.read())
                raise ShoalError(f"the results are on {status.leader_node}, out of reach: {said}")
            with tarfile.open(fileobj=ssh.stdout, mode="r|") as archive:
                archive.extractall(target, filter="data")
        if status.ended_at:
            marker.touch()

    def command_for(self, host: str, command: Sequence[str]) -> list[str]:
        habits = self._spec.habits
        if habits.tool and network.is_this_host(host):  # Those tools need no sshd where they run.
            return list(command)
        return over_ssh(host, command, habits.ssh_options)


def over_ssh(host: str, command: Sequence[str], chosen: Sequence[str] = ()) -> list[str]:
    # Nobody is there to answer a prompt.
    options = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
    return ["ssh", *options, *chosen, "--", host, shlex.join(command)]

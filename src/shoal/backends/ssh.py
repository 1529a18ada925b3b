"""Hosts that the system's `ssh` reaches, with the user's own keys and configuration."""

import shlex
import shutil
from collections.abc import Sequence

from shoal import network
from shoal.backends.hosts import HostsBackend
from shoal.errors import UsageError
from shoal.job.store import JobRecord


class SshBackend(HostsBackend):
    @classmethod
    def check(cls, record: JobRecord, workers: int) -> None:
        if not record.spec.hosts and not record.spec.discovery_script:
            raise UsageError("--on ssh needs --hosts, --hostfile or --host-discovery-script")
        if not shutil.which("ssh"):
            raise UsageError("--on ssh needs the ssh command; install an OpenSSH client")
        super().check(record, workers)

    def command_for(self, host: str, command: Sequence[str]) -> list[str]:
        habits = self._spec.habits
        if habits.tool and network.is_this_host(host):  # Those tools need no sshd where they run.
            return list(command)
        return over_ssh(host, command, habits.ssh_options)


def over_ssh(host: str, command: Sequence[str], chosen: Sequence[str] = ()) -> list[str]:
    # Nobody is there to answer a prompt.
    options = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
    return ["ssh", *options, *chosen, "--", host, shlex.join(command)]

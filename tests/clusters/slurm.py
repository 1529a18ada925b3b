"""The test bed's Slurm: three nodes with four fake GPUs each. One partition is preempted, and one
takes jobs from the login node only."""

import os
import secrets
import stat

_SETTINGS = """
ClusterName=testbed
SlurmctldHost=ctl
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={hosts}/%n/spool
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={hosts}/%n/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
SlurmdTimeout=20
MessageTimeout=5
ReturnToService=2
NodeName=node[1-3] Sockets=2 CoresPerSocket=72 ThreadsPerCore=1 RealMemory=256000 Gres=gpu:v100:4
PartitionName=gpu Nodes=ALL Default=YES PriorityTier=10 PreemptMode=OFF
PartitionName=low Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE GraceTime=10
PartitionName=strict Nodes=ALL PriorityTier=10 PreemptMode=OFF AllocNodes=ctl DefCpuPerGPU=6
"""
_ACCOUNTING = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageEnforce=limits\n"
_DATABASE = """
DbdHost=localhost
SlurmUser=root
LogFile={folder}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_START_THE_DATABASE = """
mkdir /run/database
options='--no-defaults --datadir=/run/database --innodb-log-file-size=8M'
mariadb-install-db $options --skip-test-db
mariadbd $options --user=root --socket=/run/database/socket --bind-address=127.0.0.1 \\
    --skip-grant-tables &
until [ -e /run/database/socket ]; do sleep 0.1; done
slurmdbd
until sacctmgr list cluster; do sleep 0.1; done
"""


def configure(bed):
    folder = bed.folder / "slurm"
    (folder / "state").mkdir(parents=True)
    settings = _SETTINGS.format(folder=folder, hosts=bed.folder / "hosts")
    (folder / "slurm.conf").write_text(settings + _ACCOUNTING * bed.keeps_accounts)
    (folder / "slurmdbd.conf").write_text(_DATABASE.format(folder=folder))
    (folder / "slurmdbd.conf").chmod(0o600)
    (folder / "gres.conf").write_text(f"Name=gpu Type=v100 File={folder}/gpu[0-3]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Or slurmd looks for systemd.
    for number in range(4):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)


def daemons(host):
    """The commands that start Slurm on a host."""
    folder = host.bed.folder / "slurm"
    files = [f"--{kind}-file=/run/munge/{kind}" for kind in ("pid", "seed", "log")]
    return [
        ["mount", "--bind", folder, "/etc/slurm"],
        ["mkdir", "/run/munge"],
        ["munged", "--force", f"--key-file={folder}/munge.key", *files],
        *[["sh", "-ec", _START_THE_DATABASE]] * (host.name == "ctl" and host.bed.keeps_accounts),
        ["slurmctld"] if host.name == "ctl" else ["slurmd", "-b"],
    ]

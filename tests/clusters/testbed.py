"""Four hosts on one machine, each with its own network, name, mounts and process ids.

They sit on a bridge with no route out, share their files as over NFS, and run sshd. `ctl` also runs
etcd and Slurm's controller. Setting this up takes root; jobs run as an ordinary user.
"""

import compileall
import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.clusters import slurm
from tests.harness import PATIENCE, PROGRAMS, wait_until

ROOT = Path(__file__).parents[2]
USER, UID = "trainee", 4321
ADDRESSES = {
    name: f"192.168.77.{10 + n}" for n, name in enumerate(("ctl", "node1", "node2", "node3"))
}
IPV6 = {name: f"fd00:77::{10 + n}" for n, name in enumerate(ADDRESSES)}
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"


def system(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


class Host:
    def __init__(self, bed, name):
        self.bed, self.name, self.address = bed, name, ADDRESSES[name]
        self.ipv6 = IPV6[name]
        self.namespace = f"{bed.name}-{name}"
        self.folder = bed.folder / "hosts" / name
        self.disk = self.folder / "disk"
        """What this host alone sees at `bed.private`."""
        self._power = self._init = None

    def boot(self):
        if self._power:
            return
        ready = self.folder / "ready"
        ready.unlink(missing_ok=True)
        self.bed.switch("link", "set", self.name, "up")
        isolate = ["unshare", "--uts", "--ipc", "--mount", "--pid", "--mount-proc", "--kill-child"]
        with (self.folder / "boot.log").open("ab") as log:
            self._power = subprocess.Popen(
                ["ip", "netns", "exec", self.namespace, *isolate, "sh", "-ec", self._boot_script()],
                env={"PATH": PATH},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: ready.exists() or self._power.poll() is not None, f"{self.name} to boot")
        assert ready.exists(), (self.folder / "boot.log").read_text()
        (self._init,) = psutil.Process(self._power.pid).children()

    def crash(self):
        """Its peers hear nothing, not even the closing of a connection."""
        if self._power:
            self.bed.switch("link", "set", self.name, "down")
            self._init.kill()
            self._power.wait()
            self._power = None
            with contextlib.suppress(subprocess.CalledProcessError):  # Not every kernel can.
                self.inside("ss", "--kill", "--tcp", capture_output=True)

    def inside(self, *command, **options):
        """As root, in its network only."""
        return system("ip", "netns", "exec", self.namespace, *command, **options)

    def pythons_listen_at(self):
        sockets = self.inside("ss", "-Htlnp", capture_output=True, text=True).stdout.splitlines()
        ours = (line for line in sockets if '"python' in line or '"shoal' in line)
        return {line.split()[3].rpartition(":")[0] for line in ours}

    def block(self, rule="", verdict="drop"):
        """Refuse incoming packets from other hosts, or those that match an nftables `rule`."""
        chain = f"type filter hook input priority 0; iifname != lo {rule} {verdict};"
        self.inside("nft", "-f", "-", input=f"table ip t {{ chain c {{ {chain} }}; }}", text=True)

    def cut_off(self):
        self.bed.switch("link", "set", self.name, "nomaster")

    def mend(self):
        self.bed.switch("link", "set", self.name, "master", "bridge0")
        self.inside("nft", "flush", "ruleset")
        self.inside("ip", "neighbour", "flush", "all")

    def resolve(self, **names):
        """Rewrite its /etc/hosts, with the true addresses but for `names`; None leaves one out."""
        entries = {"localhost": "127.0.0.1", **ADDRESSES, **names}
        lines = [f"{address} {name}\n" for name, address in entries.items() if address]
        (self.folder / "hosts").write_text("".join(lines))

    def command(self, *command, cwd="/", env=None, root=False):
        variables = {"PATH": PATH, "HOME": self.bed.home, "USER": USER, "LANG": "C.UTF-8"}
        variables |= {"PYTHONPATH": self.bed.python_path, **(env or {})}
        user = [] if root else [f"--setuid={UID}", f"--setgid={UID}"]
        enter = ["nsenter", f"--target={self._init.pid}", "-n", "-u", "-m", "-p", "-i", *user]
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return [*enter, "env", "-i", "-C", *map(str, (cwd, *assignments, *command))]

    def run(self, *command, **options):
        whole = self.command(*command, **options)
        return subprocess.run(
            whole, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )

    def processes(self):
        """The user's, as this machine numbers them."""
        if not self._power:
            return []
        found, own = [], Path(f"/proc/{self._init.pid}/ns/pid").readlink()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_here = Path(f"/proc/{process.pid}/ns/pid").readlink() == own
                if is_here and process.uids().real == UID and process.status() != "zombie":
                    found.append(process)
        return found

    def process(self, pid):
        """The one that this host numbers so, or None."""
        for process in self.processes():
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if status.partition("NSpid:")[2].partition("\n")[0].split()[-1] == str(pid):
                    return process
        return None

    def _boot_script(self):
        bed, etc = self.bed, self.bed.folder / "etc"
        binds = {"/etc/hosts": self.folder / "hosts", bed.private: self.disk}
        binds |= {f"/etc/{file}": etc / file for file in ("passwd", "group", "nsswitch.conf")}
        lines = [["hostname", self.name]]
        lines += [["mount", "--bind", source, target] for target, source in binds.items()]
        lines += [["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"]]
        lines += [["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], ["mkdir", "/run/sshd"]]
        lines += _open_the_way_to(ROOT, Path(sys.prefix), Path(sys.base_prefix))
        lines += [["/usr/sbin/sshd", "-f", etc / "sshd_config", "-E", self.folder / "sshd.log"]]
        lines += slurm.daemons(self)
        script = [shlex.join(map(str, line)) for line in lines]
        if self.name == "ctl":
            url = f"http://{self.address}:2379"
            etcd = ["etcd", "--data-dir", str(self.folder / "etcd"), "--listen-client-urls", url]
            script.append(f"{shlex.join(etcd)} --advertise-client-urls {url} &")
        ready = shlex.quote(str(self.folder / "ready"))
        return "\n".join([*script, f"touch {ready}", "while :; do sleep 1000 & wait || :; done"])


def _open_the_way_to(*paths):
    """A checkout or a Python under root's home is closed to others. Show just those."""
    lines, hidden = [], {}
    for path in sorted({path.resolve() for path in paths}):
        closed = [p for p in (path, *path.parents) if not p.stat().st_mode & 0o001]
        if closed and closed[-1] != path:
            hidden.setdefault(closed[-1], []).append(path)
    for number, (closed, inner) in enumerate(hidden.items()):
        aside = Path(f"/run/aside{number}")
        lines += [["mkdir", "-m", "700", aside], ["mount", "--rbind", closed, aside]]
        lines += [["mount", "--make-rprivate", aside]]
        lines += [["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", closed]]
        for path in inner:
            source = aside / path.relative_to(closed)
            lines += [["mkdir", "-p", path], ["mount", "--bind", source, path]]
    return lines


class Testbed:
    __test__ = False

    def __init__(self, keeps_accounts=False):
        self.keeps_accounts = keeps_accounts
        assert os.geteuid() == 0, "the cluster tests make network namespaces, which takes root"
        self.name = f"shoal-{secrets.token_hex(3)}"
        self.folder = Path(tempfile.mkdtemp(prefix="shoal-testbed-"))
        self.home, self.private = self.folder / "home", self.folder / "private"
        self.python_path = f"{ROOT / 'src'}:{PROGRAMS}"
        self.hosts = {name: Host(self, name) for name in ADDRESSES}
        self.ctl, self.node1, self.node2, self.node3 = self.hosts.values()
        self._cleanup, self._undo = contextlib.ExitStack(), contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, self.folder)
            compileall.compile_dir(ROOT / "src", quiet=1)  # The user cannot write there.
            self._configure()
            for name in ("switch", *self.hosts):
                system("ip", "netns", "add", f"{self.name}-{name}")
                cleanup.callback(system, "ip", "netns", "delete", f"{self.name}-{name}")
            self.switch("link", "add", "bridge0", "up", "type", "bridge")
            for host in self.hosts.values():
                peer = ("peer", "name", "eth0", "netns", host.namespace)
                self.switch("link", "add", host.name, "master", "bridge0", "type", "veth", *peer)
                host.inside("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
                for interface in ("lo", "eth0"):
                    host.inside("ip", "link", "set", interface, "up")
                host.boot()
                cleanup.callback(host.crash)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def switch(self, *arguments):
        system("ip", "-n", f"{self.name}-switch", *arguments)

    def users_folder(self, path):
        path.mkdir()
        os.chown(path, UID, UID)
        return path

    def use_only_ipv6(self):
        self._undo.callback(self._renumber, IPV6, ADDRESSES)
        self._renumber(ADDRESSES, IPV6)

    def _renumber(self, old, new):
        for name, host in self.hosts.items():
            for verb, address in (("delete", old[name]), ("add", new[name])):
                prefix = (f"{address}/64", "nodad") if ":" in address else (f"{address}/24",)
                host.inside("ip", "address", verb, *prefix, "dev", "eth0")
            host.resolve(**new)

    def restore(self):
        """Undo every fault, and end what the user left running."""
        self._undo.close()
        for host in self.hosts.values():
            host.mend()
            host.resolve()
            host.boot()
            host.inside("sh", "-c", "! ip link show spare 2>/dev/null >&2 || ip link delete spare")
        while leftovers := self.processes():
            for process in leftovers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def processes(self):
        return [process for host in self.hosts.values() for process in host.processes()]

    def _configure(self):
        self.folder.chmod(0o755)
        etc, ssh = self.folder / "etc", self.home / ".ssh"
        for folder in (etc, self.private):
            folder.mkdir()
        for folder in (self.home, ssh):
            self.users_folder(folder)
        for host in self.hosts.values():
            host.folder.mkdir(parents=True)
            self.users_folder(host.disk)
            host.resolve()
        for key in (etc / "host_key", ssh / "id_ed25519"):
            system("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        os.chown(ssh / "id_ed25519", UID, UID)
        account = f"{USER}:*:{UID}:{UID}::{self.home}:/bin/sh\n"
        files = {
            etc / "passwd": Path("/etc/passwd").read_text() + account,
            etc / "group": Path("/etc/group").read_text() + f"{USER}:x:{UID}:\n",
            etc / "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            etc / "sshd_config": (
                f"HostKey {etc}/host_key\nAuthorizedKeysFile {ssh}/id_ed25519.pub\n"
                "AuthenticationMethods publickey\nStrictModes no\nUsePAM no\n"
                f"SetEnv PYTHONPATH={self.python_path}\n"
            ),
            ssh / "known_hosts": f"* {(etc / 'host_key.pub').read_text()}",
            ssh / "config": "Host nickname\n  HostName node3\n",
        }
        for path, text in files.items():
            path.write_text(text)
        slurm.configure(self)

"""python -m tests.clusters.chaos [--faults N] [--seed S] [--shards K]

Runs one job on the test bed through a seeded schedule of faults, each at a chosen point of a step
or a state transfer, and compares its weights with a calm run's. The seed fixes the faults and
their points; which replica gets to a point first is up to the machine. With shards, a replica's
death or freeze is that of one of its processes.
"""

import argparse
import contextlib
import fcntl
import random
import signal
import time
from collections import Counter

import psutil

from tests.clusters.site import Site
from tests.clusters.testbed import Testbed
from tests.harness import python

FAULTS = (
    *("kill replica", "kill agent", "freeze", "partition"),
    *("lose host", "lose coordinator", "resize"),
)
STEP_POINTS = ("compute", "exchange", "commit", "stepped", "saving")
TRANSFER_POINTS = ("donating", "receiving")
SIZES = (2, 3, 4)
LONGEST_OUTAGE = 15.0
"""An outage lasts until the job has moved on without the victim. It cannot if that was the last
holder of the state, or a cut-off coordinator that still renews its lease."""


class Chaos:
    def __init__(self, site, seed, shards=1):
        self.site, self.bed, self.chance = site, site.bed, random.Random(seed)
        self.counts = Counter()
        self._shards, self._prefix = shards, ("env", "SHARDED=1") if shards > 1 else ()
        hosts = "--hosts=" + ",".join(f"node{number}:{2 * shards}" for number in (1, 2, 3))
        sizes = "--workers=3", f"--procs={shards}", f"--shards={shards}"
        limits = "--max-restarts=100", "--liveness-timeout=2s"
        self.trial = site.submit(
            hosts,
            *sizes,
            *limits,
            *(f"--env={v}" for v in self._prefix[1:]),
            "--",
            *python("endless.py"),
        )

    def run(self, faults, report=lambda text: None):
        """Returns the number of steps, once the job has ended with a calm run's weights."""
        kinds = [FAULTS[number % len(FAULTS)] for number in range(faults)]
        self.chance.shuffle(kinds)
        for number, kind in enumerate(kinds, start=1):
            point = self.chance.choice(STEP_POINTS + TRANSFER_POINTS)
            self._inflict(kind, point, random.Random(self.chance.random()))
            self.counts.update((kind, point))
            report(f"{number}: {kind} at {point}; step {self._step()}")
        self.site.write("stop", "")
        self.trial.wait()
        ending = self.trial.trace("finish", leader=True)[-1]
        alone = *self._prefix, *python("endless.py", ending["steps"])
        self.site.start(self.bed.ctl, *alone).process.wait()
        calm = self.trial.trace("finish")[-1]
        assert (calm["size"], calm["pid"] != ending["pid"]) == (1, True)
        assert (ending["steps"], ending["hash"]) == (calm["steps"], calm["hash"])
        self.site.wait_until_idle()
        return ending["steps"]

    def _inflict(self, kind, point, chance):
        self._wait_for_two_hosts()
        trapped = self._trap(point)
        workers = self._workers()
        # Mostly the replica that was caught; otherwise one that waits for it.
        caught = [w for w in workers if w.name.endswith(f"-{trapped['worker']}") and w.pid]
        victim = caught[0] if caught and chance.random() < 0.7 else chance.choice(self._running())
        with self._fault(kind, victim, chance):
            self._latch.close()
            step, deadline = self._step(), time.monotonic() + LONGEST_OUTAGE
            self.trial.wait_for(lambda: self._step() > step + 3 or time.monotonic() > deadline)
        step = self._step()
        self.trial.wait_for(lambda: self._step() > step, f"a step after {kind} at {point}")

    @contextlib.contextmanager
    def _fault(self, kind, victim, chance):
        host = self.bed.hosts[victim.node]
        launcher = self.trial.instance("launcher")
        agent = host.process(victim.pid)
        tree = []
        with contextlib.suppress(psutil.NoSuchProcess):
            tree = [agent, *agent.children(recursive=True)] if agent else []
        replica = tree[2:]
        if self._shards > 1 and replica:
            replica = [chance.choice(replica)]
        if kind in ("partition", "lose host") and chance.random() < 0.25:
            host = self.bed.hosts[launcher.node]
        match kind:
            case "kill replica":
                _signal(replica, signal.SIGKILL)
            case "kill agent":
                _signal(tree[:1], signal.SIGKILL)
            case "freeze":
                _signal(chance.choice((tree, replica)), signal.SIGSTOP)
            case "partition":
                host.cut_off()
            case "lose host":
                host.crash()
            case "lose coordinator":
                _signal([self.bed.hosts[launcher.node].process(launcher.pid)], signal.SIGKILL)
            case "resize":
                self._resize(chance.choice([n for n in SIZES if n != len(self._workers())]))
        yield
        _signal(tree, signal.SIGCONT)
        host.mend()
        host.boot()

    def _trap(self, point):
        seen = len(self.trial.trace("trapped"))
        self._latch = (self.site.folder / "latch").open("w")
        fcntl.flock(self._latch, fcntl.LOCK_EX)
        self.site.write("trap", point)

        def is_sprung():
            return self.trial.trace("trapped")[seen:]

        if point in TRANSFER_POINTS and not is_sprung():  # A newcomer needs the state.
            self._resize(len(self._workers()) + 1)
        return self.trial.wait_for(is_sprung, f"a replica at {point}")[0]

    def _resize(self, size):
        """Returns once the job has heard of it, since the change may wait for a trapped replica."""
        self.site.start(self.bed.ctl, "shoal", "scale", "job", f"--workers={size}")
        self.trial.wait_for(lambda: self.trial.status().workers == size, f"{size} workers")

    def _wait_for_two_hosts(self):
        """So that no single fault ends every process of the job."""
        if len(self._workers()) > max(SIZES):
            self._resize(3)

        def is_spread():
            running = self._running()
            hosts = {worker.node for worker in running}
            if len(hosts) == 1 and len(running) == self.trial.status().workers:
                self._resize(3)  # More than one host has room for.
            return len(hosts) > 1

        self.trial.wait_for(is_spread, "workers on two hosts")

    def _workers(self):
        instances = self.trial.status().instances
        return [i for i in instances if i.role == "worker" and i.status != "LEAVING"]

    def _running(self):
        return [worker for worker in self._workers() if worker.status == "RUNNING"]

    def _step(self):
        return self.trial.status().step


def _signal(processes, number):
    for process in filter(None, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int, default=1)
    arguments = parser.parse_args()
    began_at = time.monotonic()
    with Testbed() as bed:
        chaos = Chaos(Site(bed, "chaos"), arguments.seed, arguments.shards)
        try:
            steps = chaos.run(arguments.faults, lambda text: print(text, flush=True))
        except AssertionError:
            print(chaos.trial.log()[-6000:], *chaos.trial.status().instances, sep="\n")
            raise
        takeovers = chaos.trial.log().count("a new one took over")
        resumptions = chaos.trial.log().count("resuming from the checkpoint")
    minutes = (time.monotonic() - began_at) / 60
    print(", ".join(f"{name}: {count}" for name, count in sorted(chaos.counts.items())))
    print(
        f"{arguments.faults} faults in {minutes:.0f} min: {steps} steps, "
        f"{takeovers} takeovers, {resumptions} returns to a checkpoint, and the calm run's weights"
    )


if __name__ == "__main__":
    main()

"""Lets a test program disturb its own job at exact points, and keeps a trace of what it did.

The acts come as JSON in $ACTS; `tests/acts.py` builds them.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import torch

import shoal
from shoal.client.folder_job import FolderJob
from shoal.common.control.connection import wait_at_most
from shoal.distributed.early_exchange import EarlyExchange
from shoal.distributed.group import Group
from shoal.distributed.process_group import ProcessGroupTransport
from shoal.distributed.reduce_scatter import ReduceScatter
from shoal.distributed.shared_memory import SharedMemory
from shoal.distributed.topic import EndingLoop, Passing, Stopping
from shoal.distributed.transport import reaching_a_peer
from shoal.training.replica import relay

ACTS = json.loads(os.environ.get("ACTS", "[]"))
SCRATCH = Path(os.environ.get("SCRATCH", "."))
WORKER = int(os.environ.get("SHOAL_WORKER", "0").rpartition("-")[2])
UNEVEN_COMMITS = {Passing: "commit", Stopping: "stopping", EndingLoop: "last commit"}
run = None
current_step = -1
received = []
"""The sizes of the blocks of state that have come since the last step."""
transports = set()
"""Those that have brought gradients since the last step."""
early_exchanges = []
"""Those that have finished since the last step."""
if os.environ.get("SHOAL_TEST_GPU"):  # NCCL lets ranks share a GPU if it takes them for hosts.
    os.environ["NCCL_HOSTID"] = str(os.getpid())


def join(**options):
    global run
    run = shoal.join(**options)
    assert run.device.type == ("cuda" if os.environ.get("SHOAL_TEST_GPU") else "cpu")
    record(event="start")
    point("start")
    return run


def steps(*arguments, **options):
    global current_step
    for step in run.steps(*arguments, **options):
        current_step = step.index
        if received:
            record(event="received", bytes=sum(received))
            received.clear()
        point("step")
        _await_size()
        yield step
        record(
            event="step",
            step=step.index,
            epoch=step.epoch,
            loss=step.loss,
            transports=sorted(transports),
            sent_early=bool(early_exchanges),
            ids=step.totals["ids"].tolist() if "ids" in step.totals else None,
        )
        transports.clear()
        early_exchanges.clear()
        point("stepped")


def finish(*objects, **facts):
    point("ending")
    record(event="finish", hash=digest(objects), leader=run.is_leader, **facts)


def digest(value):
    if hasattr(value, "state_dict"):
        return digest(value.state_dict())
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().flatten()
        return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()
    if isinstance(value, dict):
        return digest(sorted(value.items(), key=lambda item: str(item[0])))
    text = "".join(map(digest, value)) if isinstance(value, list | tuple) else repr(value)
    return hashlib.sha256(text.encode()).hexdigest()


def record(**facts):
    facts |= {"pid": os.getpid(), "size": run.world_size, **place()}
    with (SCRATCH / "trace").open("ab", buffering=0) as trace:
        trace.write(json.dumps(facts).encode() + b"\n")


def place():
    return {"worker": WORKER, "rank": run.rank, "shard": run._manager.shards.rank}


def once(name):
    try:
        (SCRATCH / f"once-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def point(name):
    here = {"at": name, "step": current_step, **place()}
    for number, act in enumerate(ACTS):
        applies = all(act.get(key, value) == value for key, value in here.items())
        applies = applies and current_step > act.get("after", -2)
        if applies and (act.get("always") or once(number)):
            record(event="act", do=act["do"], step=current_step, agent=agent())
            _perform(act)


def agent():
    if "SHOAL_JOB" not in os.environ:
        return None
    import psutil

    return psutil.Process().parent().ppid()


def wait_for_orders():
    manager = run._manager
    manager.link.wait_for(manager._is_newer)


def _await_size():
    """Hold each step until the next change is on its way, so that the job cannot outrun one."""
    due = [act for act in ACTS if "size" in act and act["step"] <= current_step]
    if due and run.is_leader and run.world_size != due[-1]["size"]:
        wait_for_orders()


def _perform(act):
    match act["do"]:
        case "scale":
            job = FolderJob.find(os.environ["SHOAL_JOB"])
            options = {"relative": False, "timeout": 120}
            threading.Thread(
                target=job.scale, args=(act["workers"],), kwargs=options, daemon=True
            ).start()
        case "signal":
            if act["whom"] != "replica":
                os.kill(agent(), act["signal"])
            if act["whom"] != "agent":
                os.killpg(0, act["signal"])
            if act["signal"] == signal.SIGKILL:
                threading.Event().wait()
            elif act["signal"] != signal.SIGSTOP:
                wait_for_orders()
        case "suspend":
            FolderJob.find(os.environ["SHOAL_JOB"]).request_suspension()
            wait_for_orders()
        case "raise":
            raise ValueError("this was planned")
        case "gate":  # Reading a pipe blocks until the test has opened and closed it.
            subprocess.run(["cat", SCRATCH / f"gate-{act['name']}"], check=True)
        case "lag":  # Until another member has left, and the rest have given the group up.
            wait_for_orders()
            for link in run._manager.group._links:
                with contextlib.suppress(ConnectionError):
                    link.wait = wait_at_most(None)
                    link.read_into(memoryview(bytearray(1)))
        case "hang":
            threading.Event().wait()
        case "meet":
            wait_for_orders()
        case "await":
            pass
        case unknown:
            sys.exit(f"no such act: {unknown}")


def _hook(owner, method, name):
    original = getattr(owner, method)

    def hooked(*arguments, **options):
        point(name)
        return original(*arguments, **options)

    setattr(owner, method, hooked)


def _commit_unevenly(manager):
    """Adds points at which rank 0 has let rank 1 finish a round, and nobody else."""
    run_round, vote, name = manager.run_round, manager._vote, None

    def hooked_round(self, topic, report, *arguments, **options):
        nonlocal name
        is_an_audit = isinstance(topic, EndingLoop) and report is not None
        name = None if is_an_audit else UNEVEN_COMMITS.get(type(topic))
        return run_round(self, topic, report, *arguments, **options)

    def hooked_vote(self):
        if not (name and self.leads):
            return vote(self)
        mark, links = memoryview(bytearray(1)), self.group._links
        with reaching_a_peer():
            for link in links:
                link.read_into(mark)
            for rank, link in enumerate(links, start=1):
                link.write(mark)
                if rank == 1:
                    point(name)
        return None

    manager.run_round, manager._vote = hooked_round, hooked_vote


def _send_half(hand_out):
    def hooked(self, ranks, header, blocks):
        def interrupted():
            for number, block in enumerate(blocks):
                if number == 2:
                    point("donating")
                yield block

        hand_out(self, ranks, header, interrupted())
        if blocks:
            point("donated")

    return hooked


def _note_use(transport):
    swap = transport.swap

    def noted(self, sends, receives, *channel):
        if receives:
            transports.add(self.name)
        return swap(self, sends, receives, *channel)

    transport.swap = noted


def _note_received(take_block):
    def noted(self, target):
        received.append(len(target))
        return take_block(self, target)

    return noted


def _note_early(finish):
    def noted(self, wait):
        finish(self, wait)
        early_exchanges.append(True)

    return noted


def install_hooks(points):
    from shoal.training.checkpoint import tensor_file
    from shoal.training.replica.manager import ReplicaManager

    if "exchange" in points:
        _hook(ReduceScatter, "_gather", "exchange")
    if points & set(UNEVEN_COMMITS.values()):
        _commit_unevenly(ReplicaManager)
    if points & {"donating", "donated"}:
        Group.hand_out = _send_half(Group.hand_out)
        _hook(relay, "_write", "donating")
    if "receiving" in points:
        _hook(Group, "take_block", "receiving")
        _hook(relay, "_read", "receiving")
    if "saving" in points:
        _hook(tensor_file, "_blocks", "saving")


Group.take_block, relay._read = map(_note_received, (Group.take_block, relay._read))
EarlyExchange.finish = _note_early(EarlyExchange.finish)
_note_use(SharedMemory)
_note_use(ProcessGroupTransport)
install_hooks({act["at"] for act in ACTS})

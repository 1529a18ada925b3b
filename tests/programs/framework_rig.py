"""The rig, for scripts whose loop is a framework's. With $STOCK they run without Shoal."""

import json
import os

import rig

from shoal.distributed.topic import Following
from shoal.training.core.calls import Calls
from shoal.training.core.checked_pass import CheckedPass

IS_STOCK = "STOCK" in os.environ
OPTIONS = json.loads(os.environ.get("OPTIONS", "{}"))
VERIFY_EVERY = OPTIONS.pop("verify_every", None)
FOLDER = rig.SCRATCH / "saved"


def join():
    if not IS_STOCK:
        rig.join(verify_every=VERIFY_EVERY)


def point(name):
    if not IS_STOCK:
        rig.point(name)


def begin_step(index):
    if not IS_STOCK:
        rig.current_step = index
        rig.point("step")


def end_step():
    if not IS_STOCK:
        rig.record(event="step", step=rig.current_step, sent_early=bool(rig.early_exchanges))
        rig.early_exchanges.clear()


def finish(model, **facts):
    if IS_STOCK:
        line = {"event": "finish", "leader": True, "facts": facts}
        (rig.SCRATCH / "trace").write_text(json.dumps(line) + "\n")
    else:
        rig.finish(weights_of(model), facts=facts)


def weights_of(model):
    return model.state_dict() if IS_STOCK else rig.run.full_state_dict(model)


def _wait_for_the_size(calls, reach_boundary=Calls.reach_boundary):
    """After a step with an act that names a size, no step begins at another size."""
    manager, step = calls.manager, calls.manager.job.progress.step
    due = [act["size"] for act in rig.ACTS if "size" in act and act["step"] < step]
    reach_boundary(calls)
    while due and manager.size != due[-1]:
        if manager.rank == 0:
            rig.wait_for_orders()
        manager.barrier(Following(step, "waiting for the size"))
        reach_boundary(calls)


def _note_a_check(self, indices, repeat=CheckedPass._repeat):
    rig.record(event="check", step=rig.current_step)
    return repeat(self, indices)


CheckedPass._repeat = _note_a_check
Calls.reach_boundary = _wait_for_the_size

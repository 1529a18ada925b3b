"""Disturbances for `programs/rig.py` to perform, each tied to a step and a point within it."""

import signal


def scale(step, workers, size=None):
    return {"do": "scale", "at": "step", "step": step, "rank": 0, "workers": workers} | {
        "size": size or workers
    }


def send(number, step, rank, at="compute", whom="replica", **more):
    """`whom` is the replica with its loader processes, its "agent", or "both"."""
    place = {"step": step, "rank": rank} | more
    known = {key: value for key, value in place.items() if value is not None}
    return {"do": "signal", "signal": int(number), "at": at, "whom": whom} | known


def kill(step, rank, at="compute", whom="replica", **more):
    return send(signal.SIGKILL, step, rank, at, whom, **more)


def expect_size(step, size):
    """From this step on, the job waits for changes until it has `size` replicas."""
    return {"do": "await", "at": "step", "step": step, "size": size}


def gate(name, at="step", **place):
    """Blocks one replica until the test calls `open_gate`."""
    return {"do": "gate", "name": name, "at": at} | place


def suspend(step):
    return {"do": "suspend", "at": "step", "step": step, "rank": 0}


def lag(at):
    """The leader stalls at an uneven commit, until the others have stopped waiting for it."""
    return {"do": "lag", "at": at, "rank": 0}

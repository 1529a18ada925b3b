"""Replicas of several processes. The oracle is the same script, undisturbed in one process."""

import pytest

from tests.harness import python


@pytest.mark.parametrize(
    "arguments",
    [(8,), (6, "meta", "bf16", "weights", "twice"), (12, "frozen", "checkpointing", "streams")],
)
def test_the_weights_do_not_depend_on_the_shards(lab, calm, arguments):
    command = python("sharded.py", *arguments)
    trials = [lab.start(command, procs=shards, shards=shards) for shards in (2, 4)]
    assert [trial.result() for trial in trials] == [calm(command)["hash"]] * 2

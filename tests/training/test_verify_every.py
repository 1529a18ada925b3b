"""Replicas that check each other."""

import itertools
import re
from collections import Counter

import pytest
import torch

import shoal
from shoal.cli import tables
from shoal.common.job.status import State
from shoal.distributed.shares import split
from shoal.errors import UsageError
from shoal.training.checks import cross_check
from tests.acts import expect_size
from tests.harness import python
from tests.training.test_verify_command import SHARDED

CLASSIFIER = python("classifier.py")


def last_step_of(trial, worker):
    return max(entry["step"] for entry in trial.trace("step", worker=worker))


def test_a_leader_that_flips_a_bit_is_evicted_and_the_weights_are_the_calm_ones(lab, calm):
    trial = lab.start(python("faulty.py", "--workers", 0, "--since", 2), workers=3)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes(), last_step_of(trial, 0), len(trial.pids(0))) == ([3, 2], 1, 1)
    assert f"{trial.name}-worker-0 (c" in trial.events()
    assert "worker-0 was refused: it is evicted" in trial.events()
    shown = tables.job_details(trial.status(), wide=False)
    assert re.search(r"EVICTED: worker-0: .* computes wrongly\n", shown)


@pytest.mark.long
@pytest.mark.parametrize("env", [{}, {"SHOAL_TRANSPORT": "gloo", "SHOAL_OVERLAP": "1"}])
def test_one_faulty_device_takes_its_whole_worker_out(lab, calm, env):
    command = python("faulty.py", "--workers", 0, "--local-rank", 1, "--since", 4)
    trial = lab.start(command, [expect_size(5, 2)], env, workers=2, procs=2)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert (trial.sizes()[0], trial.sizes()[-1], len(trial.pids(0))) == (4, 2, 2)
    assert "computes wrongly: the bits of micro-batch" in trial.events()


def test_a_fault_is_found_at_the_first_check_and_only_checks_cost_a_micro_batch(lab):
    trial = lab.start(python("faulty.py", "--every", 5, "--workers", 2, "--since", 3), workers=3)
    trial.wait()
    assert last_step_of(trial, 2) == 4
    assert "Steps since the last check may be wrong too" in trial.events()
    computed = Counter(entry["step"] for entry in trial.trace("backward"))
    assert [computed[step] for step in (0, 1, 4, 6, 10, 12)] == [7 + 3, 7, 7, 7, 7 + 2, 7]


def test_two_replicas_that_differ_stop_and_a_third_decides(lab, calm):
    trial = lab.start(python("faulty.py", "--workers", 1, "--since", 6), workers=2)
    message = trial.wait(State.FAILED).message
    assert "each repeat their own result for micro-batch" in message
    assert all(f"worker-{index} (" in message for index in (0, 1))
    trial.job.resume(3)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert "resuming from the checkpoint of step 6" in trial.events()


def test_a_newcomer_that_does_not_repeat_itself_is_evicted_before_it_adds_anything(lab, calm):
    command = python("faulty.py", "--every", 100, "--workers", 1, "--at-random")
    acts = [expect_size(3, 2) | {"do": "scale", "workers": 2}, expect_size(5, 1)]
    trial = lab.start(command, acts)
    assert trial.result() == calm(CLASSIFIER)["hash"]
    assert trial.trace("backward", worker=1) and not trial.trace("step", worker=1)
    assert "checks nothing from step 0, since there is no second replica" in trial.events()


def test_a_script_that_is_not_deterministic_blames_no_device(lab):
    trial = lab.start(python("faulty.py", "--workers", 0, "--at-random"), procs=3)
    assert "the script is not deterministic" in trial.wait(State.FAILED).message
    assert "evicted" not in trial.events()


def test_it_is_refused_with_shards_before_the_first_step(lab):
    script = lab.script(SHARDED.replace("checkpoint_every=2", "verify_every=9"))
    status = lab.start(script, procs=2, shards=2).wait(State.FAILED)
    assert (status.step, "verify_every does not work with run.shard" in status.message) == (0, True)


def check(size, micro_batches, turn, digest_of):
    """What the replicas find, if `digest_of(rank)` is what each gets."""
    shares = split(micro_batches, (1.0,) * size)
    first = [cross_check.choose(shares, rank, turn) for rank in range(size)]
    results = [{i: digest_of(r) for i in chosen if i is not None} for r, chosen in enumerate(first)]
    if not (disputes := cross_check.find_disputes(results)):
        return None
    then = [cross_check.to_decide(disputes, rank, size) for rank in range(size)]
    results = [{index: digest_of(rank) for index in chosen} for rank, chosen in enumerate(then)]
    return cross_check.judge(cross_check.add_votes(disputes, results), size)


@pytest.mark.parametrize("size", range(3, 9))
def test_only_the_faulty_are_blamed(size):
    fresh = map(str, itertools.count())
    for micro_batches, turn in itertools.product((size, 3 * size + 1), range(3)):
        assert check(size, micro_batches, turn, lambda _: "right") is None
        assert not check(size, micro_batches, turn, lambda _: next(fresh)).is_certain
        pairs = itertools.combinations(range(size), 2) if size >= 7 else ()
        for faulty in (*([rank] for rank in range(size)), *map(list, pairs)):
            for wrong in (lambda _: "wrong", str):

                def digest_of(rank, faulty=faulty, wrong=wrong):
                    return wrong(rank) if rank in faulty else "right"

                found = check(size, micro_batches, turn, digest_of)
                assert (found.is_certain, found.ranks) == (True, faulty)


def test_it_is_refused_where_it_cannot_hold(rejoining):
    for options in ({"verify_every": 0}, {"verify_every": 5, "deterministic": False}):
        with pytest.raises(UsageError, match="verify_every"):
            shoal.join(**options)
    sizes = {"batch_size": 1, "global_batch_size": 2, "max_steps": 1}
    for data, cause in (
        (shoal.Streams(lambda *_: [torch.ones(1)]), "Streams"),
        (torch.ones(2, 1), "backward_global"),
    ):
        run, model = shoal.join(verify_every=1), torch.nn.Linear(1, 1)
        run.track(model=model)
        with pytest.raises(UsageError, match=f"verify_every does not work with .*{cause}"):
            for step in run.steps(data, **sizes):
                step.backward_global(model, torch.sum)

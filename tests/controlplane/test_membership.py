"""Properties of the membership core, under random joins, leaves, deaths and reordering."""

import pytest

from shoal.common.control.messages import Exit, Failure, Phase, Placement, ProgressReport
from shoal.common.job.spec import JobSpec
from shoal.common.job.status import State
from shoal.controlplane.membership import summary
from shoal.controlplane.membership.exit_policy import TIME_TO_WRITE
from shoal.controlplane.membership.gangs import Gangs
from shoal.controlplane.membership.roster import Contact, Replica, Worker, back_off
from shoal.controlplane.membership.stall import Stall
from shoal.controlplane.membership.throughput import Throughput, useless_size_warning
from tests.controlplane.simulation import World

SEEDS = range(60)


def make_world(seed, **options):
    shape = {
        "workers": 3,
        "min_workers": 1 + seed % 2,
        "max_workers": 6,
        "procs": 1 + seed % 3 // 2,
    }
    options = shape | {"max_restarts": 1000} | options
    return World(JobSpec(name="job", command=("train",), working_dir="/", **options), seed)


def run_until(world, condition):
    for _ in range(4000):
        if condition():
            return
        world.tick(orderly=True)
    pytest.fail("no progress:\n" + "\n".join(world.events[-10:]))


def resize(world):
    world.core.scale(world.chance.randint(world.spec.min_workers, world.spec.max_workers))


def signal_one(world):
    if world.agents and len(world.core.workers.staying) > 1 + sum(
        a.wants_to_leave for a in world.agents.values()
    ):
        world.chance.choice(list(world.agents.values())).wants_to_leave = True


def grow_and_withdraw(world):
    size = min(len(world.core.workers.lasting) + 2, world.spec.max_workers)
    added = world.core.scale(size)
    for _ in range(world.chance.randrange(20)):
        world.tick()
    world.core.withdraw([w for w in added if not summary.is_settled(world.core, w, world.now)])


def recall_one(world):
    if len(staying := world.core.workers.staying) > 1:
        worker = world.chance.choice(staying)
        world.core.on_recall(worker.index, worker.attempt, "was preempted")


def expire_one(world):
    if world.agents:
        agent = world.chance.choice(list(world.agents.values()))
        size = max(len(world.core.workers.lasting), world.spec.min_workers)
        world.core.on_expiry(agent.index, agent.attempt)
        world.core.scale(size)


def cancel_one(world):
    if world.agents:
        agent = world.chance.choice(list(world.agents.values()))
        world.core.on_cancel(agent.index, agent.attempt, world.now)


def kill_agent(world):
    if world.agents:
        world.kill_agent(world.chance.choice(list(world.agents.values())))


def kill_replica(world):
    if processes := world.processes():
        world.chance.choice(processes).exit = Exit(-9)


def freeze_or_thaw(world):
    if world.agents:
        world.chance.choice(list(world.agents.values())).frozen ^= True


def disturb(world, faults):
    for _ in range(400):
        if world.chance.random() < 0.06:
            world.chance.choice(faults)(world)
        world.tick()
    for agent in world.agents.values():
        agent.frozen = False


def check_it_settles_and_succeeds(world):
    may_suspend = world.outcome or all(
        agent.wants_to_leave or world.core.workers[agent.index].leaving
        for agent in world.agents.values()
        if any(p.step is not None and p.exit is None for p in agent.processes.values())
    )
    for _ in range(100):
        world.tick(orderly=True)
    if world.outcome:
        assert may_suspend, "a worker that had the state was not sent away"
        assert world.outcome.state is State.SUSPENDED
        return
    changed = world.core.scale(4)
    size = 4 * world.spec.procs_per_worker

    def is_settled():
        trainers = [p for p in world.processes() if p.group and len(p.group.members) == size]
        in_effect = all(summary.is_settled(world.core, worker, world.now) for worker in changed)
        counted = summary.world_size(world.core, world.now)
        return in_effect and len(world.agents) == 4 and len(trainers) == counted == size

    run_until(world, is_settled)
    assert summary.job_state(world.core, world.now) == (State.RUNNING, "")
    world.last_step = world.furthest + 5
    run_until(world, lambda: world.outcome)
    assert (world.outcome.state, world.furthest) == (State.SUCCEEDED, world.last_step)


@pytest.mark.parametrize("seed", SEEDS)
def test_planned_changes_lose_no_step_and_spend_no_restart(seed):
    world = make_world(seed, max_restarts=0)
    disturb(world, [resize, signal_one, grow_and_withdraw, recall_one, expire_one])
    check_it_settles_and_succeeds(world)
    assert world.redone == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_the_job_recovers_from_any_faults(seed):
    world = make_world(seed, liveness_timeout=1.0)
    faults = [
        resize,
        signal_one,
        recall_one,
        expire_one,
        cancel_one,
        kill_agent,
        kill_replica,
        freeze_or_thaw,
        World.replace_coordinator,
    ]
    disturb(world, faults)
    check_it_settles_and_succeeds(world)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_survivor_is_never_restarted_and_no_step_redone(seed):
    world = make_world(seed)
    run_until(world, lambda: world.furthest)
    keeper = world.chance.choice(world.processes())

    def kill_another(world):
        if others := [process for process in world.processes() if process is not keeper]:
            world.chance.choice(others).exit = Exit(-9)

    disturb(world, [kill_another, World.replace_coordinator])
    assert keeper.exit is None
    check_it_settles_and_succeeds(world)
    assert world.redone == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_suspension_at_any_moment_saves_the_last_step(seed):
    world = make_world(seed)
    for _ in range(world.chance.randrange(60)):
        if world.chance.random() < 0.1:
            resize(world)
        world.tick()
    world.core.exit_policy.suspending = True
    run_until(world, lambda: world.outcome)
    assert (world.outcome.state, world.checkpoint) == (State.SUSPENDED, world.furthest)


def test_a_thousand_workers_regroup_after_a_death():
    world = make_world(0, workers=1000, max_workers=1000)
    world._advance = lambda process: process.say(phase=Phase.READY)
    run_until(world, lambda: world.generations)
    kill_agent(world)
    run_until(world, lambda: len(world.generations) == 2)
    assert [len(ranks) for _, ranks in world.generations.values()] == [1000, 1000]


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_deaths_together_are_one_recovery_and_redone_steps_are_no_progress(max_restarts):
    world = make_world(0, max_restarts=max_restarts)
    lives = 0
    while not world.outcome:
        run_until(world, lambda: world.outcome or any(p.step == 5 for p in world.processes()))
        lives += not world.outcome
        for process in world.processes():
            process.exit = Exit(-9)
    assert (world.outcome.state, lives) == (State.FAILED, max_restarts + 1)


@pytest.mark.parametrize("until", ["it is done", "it hangs", "it freezes", "it dies", "an abort"])
def test_a_failed_job_waits_for_a_checkpoint_until(until):
    world = make_world(0, liveness_timeout=1000 if until == "it hangs" else 10)
    run_until(world, lambda: world.core.exit_policy.progress.step > 5)
    exit_policy, writer = world.core.exit_policy, next(iter(world.processes()))

    def report(is_writing):
        writer.say(is_writing_checkpoint=is_writing)
        replicas = world.core.workers.replicas
        run_until(
            world, lambda: any(r.status.is_writing_checkpoint for r in replicas) == is_writing
        )

    report(True)
    assert not exit_policy.find_last_writer(world.now)
    exit_policy.fail("for good")
    worker = exit_policy.find_last_writer(world.now)
    assert worker.replicas[0].status.is_writing_checkpoint
    match until:
        case "it is done":
            report(False)
        case "it hangs":
            world.now += TIME_TO_WRITE + 1
        case "it freezes":
            world.now += 11
        case "it dies":
            world.core.on_agent_gone(worker.index, worker.attempt, world.now)
        case "an abort":
            exit_policy.abort("it was deleted")
    assert not exit_policy.find_last_writer(world.now)


def test_replicas_that_exit_on_a_fatal_error_are_not_shown_as_awaited():
    world = make_world(0)
    run_until(world, lambda: world.core.exit_policy.progress.step > 5)
    world._advance = lambda _: None
    for process in world.processes():
        process.say(phase=Phase.GONE, failure=Failure("diverged", "", "", fatal=True))
    run_until(world, lambda: not summary.world_size(world.core, world.now))
    assert summary.job_state(world.core, world.now) == (State.RUNNING, "stopping on an error")


def test_the_step_falls_back_with_the_job():
    world = make_world(0)
    run_until(world, lambda: world.core.exit_policy.progress.step > 50)
    world.checkpoint = 10
    for process in world.processes():
        process.exit = Exit(-9)
    run_until(world, lambda: world.redone > 5)
    assert 10 <= world.core.exit_policy.progress.step <= 16


@pytest.mark.parametrize("seed", range(20))
def test_a_new_coordinator_keeps_the_size_that_was_asked_for(seed):
    world = make_world(seed)
    run_until(world, lambda: world.furthest)
    world.core.on_recall(0, world.core.workers[0].attempt, "was preempted")
    world.core.scale(size := world.chance.choice([world.spec.min_workers, 5]))
    for _ in range(seed % 5):
        world.tick()
    world.replace_coordinator()
    for _ in range(300):
        world.tick(orderly=True)
    assert len(world.agents) == len(world.core.workers) == size
    assert (0 in world.core.workers, world.redone) == (False, 0)


def test_a_stall_is_told_once_with_who_is_waited_for():
    world = make_world(0, workers=2)
    run_until(world, lambda: world.furthest > 5)
    healthy, sleeper = world.processes()
    healthy.progress = ProgressReport(rounds=1, pace=9.0, waits=True)
    sleeper.progress = ProgressReport(rounds=1, pace=1.0, activity="loading data")
    sleeper.is_asleep, began = True, world.now
    run_until(world, lambda: world.now > began + 59.5)
    cause = "waiting for worker-1 (loading data)"
    assert summary.job_state(world.core, world.now) == (State.RUNNING, f"no step for 59s; {cause}")
    notes = [note for _, note in summary.worker_states(world.core, world.now).values()]
    assert notes == ["leader", "waited for: loading data"]
    sleeper.is_asleep, stalled_at = False, world.furthest
    run_until(world, lambda: world.furthest > stalled_at + 5)
    assert summary.job_state(world.core, world.now) == (State.RUNNING, "")
    assert [event for event in world.events if "no step" in event] == [f"no step for 30s; {cause}"]


def test_steps_that_are_all_long_make_one_event():
    stall, member = Stall(1200), Replica(Worker(0), 0, 1, Placement(), 0, 0)
    assert sum(bool(stall.observe(now // 50, [member], now)) for now in range(500)) == 1


def test_a_node_without_a_gpu_is_refused_by_replicas_that_have_one():
    world = make_world(0, workers=2)
    advance = world._advance

    def advance_on_a_device(process):
        advance(process)
        (index,) = (a.index for a in world.agents.values() if process in a.processes.values())
        process.say(pid=1, is_on_a_gpu=index != 1)

    world._advance = advance_on_a_device
    run_until(world, lambda: world.furthest > 5)
    assert list(world.core.workers) == [0]
    assert "worker-1 was refused: the job trains on GPUs" in "".join(world.events)


def test_back_off_doubles_up_to_a_minute():
    assert [back_off(crashes) for crashes in (1, 2, 3, 4, 10_000)] == [0, 0.5, 1, 2, 60]


def test_a_size_that_lowers_throughput_is_reported_once():
    throughput, warnings, step, samples = Throughput(), [], 0, 0
    for size, rate in ((3, 290), (4, 257)):
        throughput.restart(size, step)
        for _ in range(20):
            step, samples = step + 1, samples + rate
            warnings.append(
                throughput.observe(ProgressReport(step=step, samples=samples, clock=step))
            )
    assert throughput.by_size == {3: 290, 4: 257}
    assert [warning.partition(";")[0] for warning in warnings if warning] == [
        "4 replicas are slower than 3 (257 against 290 samples/s)"
    ]


def test_only_sizes_that_shrink_the_largest_share_are_useful():
    assert [n for n in range(1, 11) if not useless_size_warning(n, 8)] == [1, 2, 3, 4, 8]


@pytest.mark.parametrize("seed", range(20))
def test_expiring_workers_stay_until_their_successors_have_the_state(seed):
    world = make_world(seed)
    run_until(world, lambda: sum(w.holds_state for w in world.core.workers.values()) == 3)
    for _ in range(3):
        old = world.chance.sample(world.core.workers.lasting, world.chance.randint(1, 3))
        for worker in old:
            world.core.on_expiry(worker.index, worker.attempt)
        world.core.scale(3)
        while any(worker in world.core.workers.values() for worker in old):
            world.tick()
            assert sum(worker.holds_state for worker in world.core.workers.values()) >= 3
            assert world.now < 200
    assert (world.redone, world.checkpoint, len(world.core.workers)) == (0, 0, 3)


@pytest.mark.parametrize("size", [1, 2])
def test_an_expiring_worker_trains_on_when_its_successor_is_recalled(size):
    world = make_world(0, workers=size, min_workers=size)
    run_until(world, lambda: world.furthest)
    world.core.on_expiry(0, world.core.workers[0].attempt)
    (successor,) = world.core.scale(size)
    world.tick(orderly=True)
    world.core.on_recall(successor.index, successor.attempt, "was preempted")
    run_until(world, lambda: world.furthest > 50)
    assert list(world.core.workers) == list(range(size))


@pytest.mark.parametrize("report_is_late_by", [2, 100])
def test_a_recovery_waits_briefly_for_a_holder_whose_report_is_late(report_is_late_by):
    world = make_world(0)
    run_until(world, lambda: world.generations)
    late, victim, _ = world.agents.values()
    survivor, report = late.processes[0], world._report
    world._report = lambda agent: agent is late or report(agent)
    run_until(world, lambda: world.furthest)
    victim.processes[0].exit, broke_at = Exit(-9), world.furthest
    for _ in range(report_is_late_by):
        world.tick(orderly=True)
    is_in_time = world.furthest == broke_at
    world._report = report
    run_until(world, lambda: world.furthest > broke_at + 20)
    assert is_in_time == (survivor.exit is None) == (report_is_late_by == 2)


def test_a_gang_is_not_restarted_for_a_newcomer_that_is_still_importing():
    gangs = Gangs(JobSpec(name="job", command=("train",), working_dir="/"))
    member, newcomer = (Worker(index, 1, Contact.CONNECTED, admitted=True) for index in range(2))
    member.replicas[0] = Replica(member, 0, 1, Placement(), 0, 0)
    gangs.enrol(member)
    for now in (0, 100, 101):
        newcomer.is_warming = now < 101
        gangs.advance([member, newcomer], now)
        assert gangs.is_stopping == (now == 101)

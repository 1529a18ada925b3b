"""What both frameworks need of a job: its leader, its numbered calls and its steps."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from shoal.distributed.topic import Following
from shoal.training import start
from shoal.training.adapters.carried import CarriedState
from shoal.training.adapters.sharding.model import ShardedModel
from shoal.training.core.draws import Draws
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.core.passes import MicroBatch, Pass
from shoal.training.replica.manager import RedoError
from shoal.training.replica.rerun import is_a_rerun
from shoal.training.run import Run
from shoal.training.state.encoded import Encoded
from shoal.training.state.progress import Result


class Contribution(NamedTuple):
    """Of a micro-batch, besides the gradients that it has left on the parameters."""

    loss: Tensor | None
    """Times the weight."""
    weight: float
    record: Any
    """Plain data, which every replica gets."""


class Adapter:
    _current: ClassVar[Self | None] = None

    def __init__(self, run: Run) -> None:
        self.run, self.calls = run, run._calls
        self.leads = False
        """It lags behind `run.is_leader` until the framework has been told."""
        self.devices: int | None = None
        """The virtual ones, once the job has settled them."""
        self.shards = run._manager.shards.size
        self.sharded: ShardedModel | None = None
        """The latest trainer's model, if the job has `--shards`."""
        self._manager, self._job = run._manager, run._job
        self._take_over: Callable[[], None] = lambda: None
        self._is_alone = self._is_in_a_call = self._has_trained = False
        self._tracked: list[str] = []
        self._seed = 0
        self._metrics: dict[str, Any] = {}

    @classmethod
    def current(cls) -> Self:
        """Joins the job, unless the script has."""
        run = start.join_unless_joined()
        if cls._current is None or cls._current.run is not run:
            cls._current = cls(run)
        return cls._current

    @property
    def rank(self) -> int:
        """Never 0 on a replica that is catching up."""
        leads = self.leads if self.calls.count else self.run.is_leader
        return 0 if leads and not self._manager.departed else max(self.run.rank, 1)

    @property
    def is_setting_up(self) -> bool:
        """The script has yet to train, so all its processes have the same weights."""
        return not (self._has_trained or self._is_in_a_call)

    @property
    def driver(self) -> Driver | None:
        """While a step is open."""
        driver = self.run._loops.running
        return driver if driver and driver.step else None

    def add_to_the_seed(self, seed: int) -> None:
        """The script's own seed must change its dropout and its order, as it would elsewhere."""
        self.calls.seed, self._seed = self.calls.seed - self._seed + seed, seed

    def track(self, **objects: Any) -> None:
        """In place of what was tracked for an earlier trainer. They take the leader's values."""
        state, given = self._job.state, set(map(id, objects.values()))
        kept = {name: state.objects[name] for name in self._tracked}
        kept = {name: obj for name, obj in kept.items() if id(obj) in given}
        state.remove([name for name in self._tracked if name not in kept])
        for name, obj in objects.items():
            if obj is not None and not state.holds(obj):  # The script may have tracked it.
                kept[f"trainer_{name}" if name in state.objects else name] = obj
        self._tracked = list(kept)
        self.run.track(**kept)

    def holds(self, model: object) -> bool:
        return self._job.state.holds(model)

    def release(self) -> None:
        """The script may want the memory of its last trainer back."""
        self._job.state.remove(self._tracked)
        self._tracked, self._job.state.framework, self._take_over = [], None, lambda: None
        self._replace_the_sharded(None)

    # Shards.

    def shard(self, model: nn.Module) -> None:
        """Before each call that uses it. With one shard, it stays as it is."""
        if self.shards > 1:
            found = ShardedModel.find(model)
            self._replace_the_sharded(
                found or ShardedModel(self.run, model, lambda: self.rank == 0)
            )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """For one batch, which only this process has."""
        with self.alone(), self.sharded.computing() if self.sharded else contextlib.nullcontext():
            yield

    def _replace_the_sharded(self, new: ShardedModel | None) -> None:
        units = self.calls.sharding.units
        known = [unit for model in (self.sharded, new) if model for unit in model.units]
        units[:] = [unit for unit in units if unit not in known] + (new.units if new else [])
        self.sharded = new

    # The leader.

    def on_leading(self, take_over: Callable[[], None]) -> None:
        """`take_over` runs when this replica becomes the leader, and now if it is."""
        self._take_over = take_over
        if self.leads:
            with self.alone():
                take_over()

    def from_leader(
        self, work: str, make: Callable[[], Any] = lambda: None, *, with_shards: bool = False
    ) -> Any:
        """Every replica gets what `make` returns on the leader. If that dies first, its successor
        runs `make` too. A replica that is not with the others runs it by itself, and
        `with_shards` so do the other processes of the leader's."""
        manager = self._manager
        if self._is_alone or manager.departed or not manager.holds_state:
            return make()
        while True:
            self.notice_the_leader()
            with self.alone():
                value = make() if manager.leads or (with_shards and manager.rank == 0) else None
                offer = Encoded.of(value, "the leader's value") if manager.leads else None
            with contextlib.suppress(RedoError):
                topic, kinds = Following(self._job.progress.step, work), (Encoded | None, Encoded)
                answer = manager.run_round(topic, offer, operator.itemgetter(0), kinds)
                self.notice_the_leader()
                return answer.decode(self.run.device)

    def change_files(self, work: str, make: Callable[[], Any]) -> Any:
        """As `from_leader`, with shards. `shoal verify` leaves a framework's checkpoints alone."""
        return None if is_a_rerun() else self.from_leader(work, make, with_shards=True)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For code that only some replicas run, in which a round would find no partners."""
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def notice_the_leader(self) -> None:
        """After any round, since each may have changed the members."""
        if self.leads or not self.run.is_leader or not self._manager.holds_state:
            return
        if self._has_trained and not self._is_in_a_call:
            self.run._note(
                "the leader was lost after training, and may not have saved all that the script "
                "asked for, so the job goes back to its last checkpoint"
            )
            self._manager.depart(obsolete=True)
        self.leads = True
        self.on_leading(self._take_over)

    # Calls.

    def call(self, name: str, work: Callable[[Draws], Any], *, may_regroup: bool = True) -> Any:
        """A numbered call. A replica that is catching up gets the recorded result instead."""

        def live(draws: Draws) -> Result:
            self.notice_the_leader()
            return Result(name, Encoded.of(work(draws), f"the result of {name}"))

        with self._calling():
            number = self.run._call(name, live, may_regroup=may_regroup)
        return self._job.progress.results[number].value.decode(self.run.device)

    @contextlib.contextmanager
    def training(self, spec: LoopSpec, state: CarriedState) -> Iterator[Driver | None]:
        """None if the job has finished this loop. `state` is then as the loop left it."""

        def summarize() -> Result:
            return Result("run.steps", Encoded.of(state.summary(), "the trainer's state"))

        self._job.state.framework, number = state, self.calls.count
        with self._calling(), self.run._loops.drive(spec, summarize) as driver:
            if driver:
                state.begin_loop()
                self.notice_the_leader()
                if self.leads:
                    self.run._checkpoints.check_output()
            yield driver
            if driver and driver.step:
                self._log_the_step(driver)
        state.end_loop()
        self._has_trained = True
        if driver is None:
            state.load_state_dict(self._job.progress.results[number].value.decode(self.run.device))

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._is_alone = self._is_in_a_call = False  # The script may have caught an exception.
        if self._has_trained:
            self.from_leader("waiting for the leader")
        self._is_in_a_call = True
        try:
            yield
        except BaseException:
            self._is_alone = True  # A framework may save a checkpoint on its way out.
            raise
        self.notice_the_leader()
        self._is_in_a_call = False

    # Steps.

    def compute(self, current: Pass, compute: Callable[[MicroBatch], Contribution]) -> list[Any]:
        """Runs a pass to its commit. Returns the records of all its micro-batches, in order."""
        driver = self.driver
        assert driver is not None
        while True:
            while micro_batch := driver.next_micro_batch():
                with current.attempt.collecting(), self.computing():
                    loss, weight, record = compute(micro_batch)
                tally = current.attempt.tally
                tally.records.append(record)
                if loss is not None:
                    tally.loss, tally.weight = loss.detach().double().reshape(()), weight
            if committed := driver.commit():
                self.notice_the_leader()
                return [record.decode(self.run.device) for record in committed.tally.records]

    def end_step(self, driver: Driver) -> None:
        self._log_the_step(driver)
        driver.end_step()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """To the job's metrics, which have one line for each step."""
        plain = {
            name: value.item() if isinstance(value, Tensor) else float(value)
            for name, value in metrics.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }
        if self.driver:
            self._metrics |= plain
        elif plain:
            self.run._log(plain, known_by=next(iter(plain)))

    def _log_the_step(self, driver: Driver) -> None:
        metrics, self._metrics = self._metrics, {}
        self.run._log(metrics | {"loss": driver.open_step.loss}, known_by="loss")

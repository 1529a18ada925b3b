"""`run.steps` as a generator round the driver, which a script may leave in any way."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator

import torch

from shoal.errors import UsageError
from shoal.training import early_exit
from shoal.training.core.calls import Calls
from shoal.training.core.driver import Driver
from shoal.training.core.loop_spec import LoopSpec
from shoal.training.exit_hooks import ExitHooks
from shoal.training.state import reach
from shoal.training.state.progress import Result
from shoal.training.step import Step

_Reference = Callable[[], Iterator[Step] | None]
"""A weak one to a loop's iterator, which the script closes by dropping it."""


class Loops:
    """A script's loops follow each other. Each is ended before the next call begins."""

    def __init__(self, calls: Calls, exit_hooks: ExitHooks) -> None:
        self.running: Driver | None = None
        """That of the loop whose iterator is alive."""
        self._calls, self._exit_hooks = calls, exit_hooks
        self._iterator: _Reference = lambda: None
        exit_hooks.end_loop = self._end

    def start(self, spec: LoopSpec) -> Iterator[Step]:
        iterator: Iterator[Step] = self._steps(spec, lambda: own())
        own = weakref.ref(iterator)
        return iterator

    @property
    def seed(self) -> int:
        return self._calls.seed

    @contextlib.contextmanager
    def drive(self, spec: LoopSpec, result: Callable[[], Result]) -> Iterator[Driver | None]:
        """For an adapter, which takes the steps itself. None if the job has finished this loop."""
        driver = self._new_driver(spec)
        if not driver.enter():
            yield None
            return
        self.running = driver
        self._exit_hooks.on_loop_entered(driver)
        try:
            yield driver
        except BaseException:
            driver.abandon_pass()
            self._exit_hooks.is_broken_off = True
            raise
        finally:
            self.running = None
            driver.close()
        driver.end(result())
        self._exit_hooks.on_loop_ended(driver)

    def make_way(self, refusal: str) -> None:
        """Ends a loop that the script has left, and raises `refusal` if it is still inside one."""
        iterator = self._iterator() if self.running else None
        if iterator and early_exit.is_held(iterator, reach.callers_variables()):
            self._end()
        if self.running:
            raise UsageError(refusal)
        if self._calls.manager.departed:
            self._calls.manager.depart()
        self._end()  # One that an exception has left, or whose function has returned.

    def _new_driver(self, spec: LoopSpec) -> Driver:
        self.make_way("run.steps is already running; loops follow each other, and do not nest")
        _refuse_ddp()
        return Driver(self._calls, spec)

    def _steps(self, spec: LoopSpec, iterator: _Reference) -> Iterator[Step]:
        manager, exit_hooks = self._calls.manager, self._exit_hooks
        driver = self._new_driver(spec)
        # Looked for now, since that takes a while, and later the whole job would be waiting.
        may_enter = not manager.holds_state and driver.call >= manager.job.progress.call
        if not driver.enter(early_exit.find_counter(iterator()) if may_enter else None):
            exit_hooks.passed_over_a_loop = True
            return
        self.running, self._iterator = driver, iterator
        exit_hooks.on_loop_entered(driver)
        callers = early_exit.Callers(sys._getframe().f_back)
        try:
            while step := driver.begin_step():
                yield Step(driver, step)
                if driver.step is not step:
                    raise UsageError(
                        "this loop was ended by a later run.steps or run.track, and cannot go on; "
                        "loops follow each other, and do not nest. Use another output folder"
                    )
                driver.end_step()
        except GeneratorExit:
            if self.running is driver:
                exit_hooks.on_dropped(callers, sys._getframe().f_back)
            raise
        except BaseException:
            exit_hooks.is_broken_off = True
            raise
        finally:
            if self.running is driver:
                self.running = None
                driver.close()
        self._end()

    def _end(self) -> None:
        if driver := self._exit_hooks.driver:
            driver.end()
            self._exit_hooks.on_loop_ended(driver)
        self.running = None


class Steps:
    """The `for` statement owns the iterator, so a `break` ends the call there and then."""

    def __init__(self, loops: Loops, spec: LoopSpec) -> None:
        self._loops, self._spec = loops, spec

    def __len__(self) -> int:
        """The steps of the whole call, whichever of them this replica is there for."""
        return self._spec.count_steps(self._loops.seed)

    def __iter__(self) -> Iterator[Step]:
        return self._loops.start(self._spec)


def _refuse_ddp() -> None:
    """A script may track the bare model, and train through a wrapper."""
    wrapper = torch.nn.parallel.DistributedDataParallel
    if torch.distributed.is_initialized() and any(type(o) is wrapper for o in gc.get_objects()):
        raise UsageError(
            "the model is wrapped in DistributedDataParallel; use the plain model, since Shoal "
            "adds the gradients up itself"
        )

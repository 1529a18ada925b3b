"""The ways in which a replica's script can stop: a signal, an exception, a `break`, its end."""

import atexit
import contextlib
import importlib
import os
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

from shoal.common.control.messages import Failure, LoopAtExit
from shoal.common.debug import is_debugging
from shoal.errors import EXIT_DEPARTED, ShardLostError, ShoalError, UnfitError, UsageError
from shoal.training import early_exit
from shoal.training.core.driver import Driver
from shoal.training.outputs import Outputs
from shoal.training.replica.link import AgentLink
from shoal.training.replica.manager import ReplicaManager

_PACKAGE = Path(__file__).parents[1]
_LONGEST_TRACEBACK = 16_000
_LONGEST_MESSAGE = 1000
_CATCHING_UP = (
    "This replica was catching up: a loop that the job has finished yields no steps, and tracked "
    "state is loaded only at the live one. See docs/porting.md."
)


class ExitHooks:
    def __init__(self, manager: ReplicaManager, outputs: Outputs) -> None:
        self.driver: Driver | None = None
        """The driver of the loop that has yet to be ended."""
        self.passed_over_a_loop = False
        """The latest `run.steps` yielded nothing, because the job had done it already."""
        self.end_loop: Callable[[], None] = lambda: None
        self.is_broken_off = False
        """An exception has left the loop."""
        self.exit_status: object = None
        """The status with which the script is known to be exiting."""
        self._manager, self._outputs = manager, outputs
        self._supervised = isinstance(manager.link, AgentLink)
        self._pid = os.getpid()
        self._excepthook, self._sys_exit = sys.excepthook, sys.exit

    def install(self) -> None:
        sys.excepthook, sys.exit = self._on_exception, self._exit
        atexit.register(self._on_exit)
        # Before that of the thread pools, which an object store's client needs for a checkpoint.
        importlib.import_module("concurrent.futures.thread")
        threading._register_atexit(self._on_script_end)  # type: ignore[attr-defined]
        if threading.current_thread() is threading.main_thread():
            interrupts = (signal.SIGINT,) if self._supervised else ()
            for number in (signal.SIGTERM, signal.SIGUSR1, *interrupts):
                signal.signal(number, self._on_signal)

    def uninstall(self) -> None:
        sys.excepthook, sys.exit = self._excepthook, self._sys_exit
        self.driver, self.end_loop = None, lambda: None
        atexit.unregister(self._on_exit)
        if self._let_go():
            self._outputs.upload()

    def on_loop_entered(self, driver: Driver) -> None:
        self.driver, self.exit_status, self.is_broken_off = driver, None, False

    def on_loop_ended(self, driver: Driver) -> None:
        self.driver, self.passed_over_a_loop = None, not driver.steps_taken

    def on_dropped(self, callers: early_exit.Callers, frame: FrameType | None) -> None:
        """`frame` has let go of the loop's iterator."""
        if self._manager.departed or self.exit_status or frame is None:
            self.is_broken_off = True
        elif callers.are_unwinding(frame):
            self.exit_status = early_exit.find_exit_status()
            self.is_broken_off = self.exit_status != 0
        if not self.is_broken_off and callers.are_running(frame):
            self.run_or_exit(self.end_loop)  # Now, before the script changes anything.

    def run_or_exit(self, work: Callable[[], None]) -> None:
        """For a closing generator, whose exceptions Python would only print."""
        try:
            work()
        except SystemExit:
            self._exit_now(EXIT_DEPARTED)
        except Exception as error:
            self._on_exception(type(error), error, error.__traceback__)
            self._exit_now(1)

    def _exit(self, status: Any = None, /) -> NoReturn:
        """Nothing tells an exit handler the status."""
        self.exit_status = status
        try:
            self._sys_exit(status)
        except SystemExit as leaving:  # Python 3.11 makes the object only once it is caught.
            raise leaving

    def _on_script_end(self) -> None:
        is_in_order = not (self._manager.departed or self.exit_status or self.is_broken_off)
        if self.driver and is_in_order and os.getpid() == self._pid:
            self._manager.link.publish(loop_at_exit=LoopAtExit.CLOSED)
            self.run_or_exit(self.end_loop)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A child that the script forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        manager = self._manager
        manager.link.ask_to_leave()
        if not manager.holds_state and not manager.departed:
            manager.departed = True
            raise SystemExit(EXIT_DEPARTED)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if self.passed_over_a_loop and not (self.driver and self.driver.steps_taken):
            error.add_note(_CATCHING_UP)
        failure = describe_failure(error, frames)
        if hasattr(sys, "ps1"):  # At a prompt, an exception is not the end.
            self._excepthook(kind, error, frames)
            return
        self._manager.resign(failure=failure)
        if not failure.fatal or is_debugging():
            self._excepthook(kind, error, frames)
        elif not self._supervised:
            print(f"shoal: {failure.message}", file=sys.stderr)
        if self.driver and not failure.fatal and self._manager.shards.size == 1:
            # If a sample raised this, it will do so on every replica, and take the progress too.
            with contextlib.suppress(Exception):
                self.driver.save_mid_step()
        self._manager.checkpoints.saver.flush()

    def _on_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        manager = self._manager
        if self.driver and not manager.departed:
            if self._supervised:  # Only the agent learns the status.
                manager.link.publish(loop_at_exit=LoopAtExit.OPEN)
            elif not self.exit_status:
                manager.link.note(LoopAtExit.OPEN.value)
                self._let_go()
                self._exit_without_handlers(1)
        has_led = self._let_go()
        if has_led and not manager.departed and (fault := self._find_fault()):
            manager.resign(failure=Failure(fault, "", "", fatal=True))
            if not self._supervised:
                manager.link.note(fault)
            self._outputs.upload()
            self._exit_without_handlers(1)
        if has_led and not self._outputs.upload() and not manager.departed:
            self._exit_without_handlers(1)  # No success without the output.
        manager.link.close()

    def _let_go(self) -> bool:
        """Returns whether this replica led."""
        manager = self._manager
        if manager.departed:
            manager.resign()
        manager.disconnect()
        manager.checkpoints.saver.flush()
        has_led = manager.holds_state and manager.leads
        if has_led:
            self._outputs.fill_the_gap()
            self._outputs.flush()
        step, _ = manager.checkpoints.saver.saved or (0, 0)
        if has_led and step and manager.departed and not self._supervised:
            manager.link.note(f"stopped, with a checkpoint of step {step}")
        return has_led

    def _find_fault(self) -> str | None:
        untried, job = self._manager.checkpoints.untried_edit, self._manager.job
        if self._outputs.trouble:
            return f"the weights are saved, but the metrics are not: {self._outputs.trouble}"
        if untried and untried[1] == job.progress.step:
            return (
                f"{untried[0]}, which has no step left to apply that to; its weights "
                "are those of the old value. Train for longer, or use another output folder"
            )
        return None

    def _exit_now(self, status: int) -> NoReturn:
        self._on_exit()
        self._exit_without_handlers(status)

    def _exit_without_handlers(self, status: int) -> NoReturn:
        sys.stdout.flush()
        os._exit(status)


def describe_failure(error: BaseException, frames: TracebackType | None) -> Failure:
    stack = traceback.extract_tb(frames)
    origin = f"{type(error).__name__} at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    # Torch gives this refusal no type of its own.
    if isinstance(error, RuntimeError) and "use_deterministic_algorithms" in str(error):
        operation = str(error).partition(", but you set")[0].partition("\n")[0]
        error = UsageError(
            f"{operation}; replace it, or give up repeatable bits with "
            "shoal.join(deterministic=False)"
        )
    if isinstance(error, ShoalError):
        is_local, is_an_effect = isinstance(error, UnfitError), isinstance(error, ShardLostError)
        own = next((f for f in stack[::-1] if _is_users(f.filename)), None)
        place = f" ({Path(own.filename).name}, line {own.lineno})" if own and not is_local else ""
        return Failure(f"{error}{place}", origin, "", True, is_local, is_an_effect)
    text = "".join(traceback.format_exception(type(error), error, frames))
    message = f"{type(error).__name__}: {error}".partition("\n")[0]
    if _CATCHING_UP in getattr(error, "__notes__", ()):
        message += " (while catching up, when finished loops yield no steps)"
    return Failure(
        _sendable(message[:_LONGEST_MESSAGE]),
        origin,
        _sendable(text[-_LONGEST_TRACEBACK:]),
        fatal=False,
    )


def _is_users(filename: str) -> bool:
    libraries = _PACKAGE, Path(sysconfig.get_path("stdlib"))
    return not any(map(Path(filename).is_relative_to, libraries)) and "-packages" not in filename


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

"""The ways in which a replica's script can stop: a signal, an exception, a `break`, its end."""

import atexit
import contextlib
import dis
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType, TracebackType
from typing import NoReturn

from shoal.control.messages import Failure
from shoal.errors import EXIT_DEPARTED, ShoalError
from shoal.training.link import AgentLink
from shoal.training.loop import Loop
from shoal.training.member import Member
from shoal.training.outputs import Outputs

_PACKAGE = Path(__file__).parents[1]
_LONGEST_TRACEBACK = 16_000
_LONGEST_MESSAGE = 1000
_CATCHING_UP = (
    "This replica was catching up: a loop that the job has finished yields no steps, and tracked "
    "state is loaded only at the live one. See docs/porting.md."
)


class Endings:
    def __init__(self, member: Member, outputs: Outputs) -> None:
        self.loop: Loop | None = None
        """The one in progress, or that an exception has left."""
        self.passed_over_a_loop = False
        """The latest `run.steps` yielded nothing, because the job had done it already."""
        self._member, self._outputs = member, outputs
        self._supervised = isinstance(member.link, AgentLink)
        self._pid = os.getpid()
        self._excepthook = sys.excepthook

    def install(self) -> None:
        sys.excepthook = self._on_exception
        atexit.register(self._on_exit)
        if threading.current_thread() is threading.main_thread():
            interrupts = (signal.SIGINT,) if self._supervised else ()
            for number in (signal.SIGTERM, signal.SIGUSR1, *interrupts):
                signal.signal(number, self._on_signal)

    def uninstall(self) -> None:
        sys.excepthook = self._excepthook
        atexit.unregister(self._on_exit)
        self._on_exit()

    def run_or_exit(self, work: Callable[[], None]) -> None:
        """For a closing generator, whose exceptions Python would only print."""
        try:
            work()
        except SystemExit:
            self._exit_now(EXIT_DEPARTED)
        except Exception as error:
            self._on_exception(type(error), error, error.__traceback__)
            self._exit_now(1)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A child that the script forked.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        member = self._member
        member.link.ask_to_leave()
        if not member.holds_state and not member.departed:
            member.departed = True
            raise SystemExit(EXIT_DEPARTED)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        if self.passed_over_a_loop and not (self.loop and self.loop.has_stepped):
            error.add_note(_CATCHING_UP)
        failure = describe_failure(error, frames)
        if hasattr(sys, "ps1"):  # At a prompt, an exception is not the end.
            self._excepthook(kind, error, frames)
            return
        self._member.resign(failure=failure)
        if not failure.fatal or os.environ.get("SHOAL_DEBUG"):
            self._excepthook(kind, error, frames)
        elif not self._supervised:
            print(f"shoal: {failure.message}", file=sys.stderr)
        if self.loop and not failure.fatal:
            # If a sample raised this, it will do so on every replica, and take the progress too.
            with contextlib.suppress(Exception):
                self.loop.save_mid_step()
        self._member.custody.saver.flush()

    def _on_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        member = self._member
        if member.departed:
            member.resign()
        member.disconnect()
        member.custody.saver.flush()
        led = member.holds_state and member.rank == 0
        if led:
            self._outputs.fill_the_gap()
        step, _ = member.custody.saver.saved or (0, 0)
        if led and step and member.departed and not self._supervised:
            member.link.note(f"stopped, with a checkpoint of step {step}")
        if led and not self._outputs.upload() and not member.departed:
            os._exit(1)  # No success without the output.
        member.link.close()

    def _exit_now(self, status: int) -> NoReturn:
        self._on_exit()
        sys.stdout.flush()
        os._exit(status)


def is_breaking(frame: FrameType | None) -> bool:
    """Whether `frame`, which is dropping a loop's iterator, does so for a `break` or `return`.

    A generator is closed alike by those and by an exception on its way up, yet the first is the
    end of training, to be checkpointed as such, and the second must never be taken for it. Only
    the instruction in progress tells them apart: an exception leaves it at the one that raised.
    """
    while frame:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back  # A wrapper, such as a progress bar, that is being closed itself.
    return False


def describe_failure(error: BaseException, frames: TracebackType | None) -> Failure:
    stack = traceback.extract_tb(frames)
    origin = f"{type(error).__name__} at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    if isinstance(error, ShoalError):
        own = next((f for f in stack[::-1] if _is_users(f.filename)), None)
        place = f" ({Path(own.filename).name}, line {own.lineno})" if own else ""
        return Failure(f"{error}{place}", origin, "", fatal=True)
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
    return not Path(filename).is_relative_to(_PACKAGE) and "-packages" not in filename


def _sendable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

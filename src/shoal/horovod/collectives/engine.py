"""A rank's side of its collectives: they are issued on any thread, and carried out on one."""

import contextlib
import itertools
import os
import select
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from shoal.common import linux
from shoal.common.control.connection import Connection, wait_at_most
from shoal.distributed.abortable import AbortableWork
from shoal.distributed.devices import find_accelerator
from shoal.distributed.group import Group
from shoal.errors import ShoalError, UsageError
from shoal.horovod.collectives import hub
from shoal.horovod.collectives.algorithms import Algorithms
from shoal.horovod.collectives.protocol import (
    SIZE_LIMIT,
    Blocked,
    Closing,
    FromHub,
    Goodbye,
    Order,
    Refusal,
    Request,
    ToHub,
)
from shoal.training.state.tensors import dtype_named

T = TypeVar("T")

Finish = Callable[[list[Tensor], Order], T]
"""Makes a call's result from the algorithm's. It alone may write to the caller's tensors, and it
never runs after the call has failed, whatever a frozen peer sends when it wakes."""

_BLOCKED_AFTER = 1.0


class PeerLostError(RuntimeError):
    """A collective cannot complete, because another rank has died, ended or fallen silent."""


class Call(Generic[T]):
    def __init__(self, request: Request, tensors: list[Tensor], finish: Finish[T]) -> None:
        self.request, self.tensors, self.finish = request, tensors, finish
        self.done = threading.Event()
        self.error: Exception | None = None
        self.result: T
        on_gpu = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        self.stream = torch.accelerator.current_stream(on_gpu) if on_gpu else None
        self.issued = self.stream.record_event() if self.stream else None

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done.set()


class Engine:
    """By itself, that of a rank with no others, which carries out each call as it is issued."""

    is_alone = True

    def __init__(self) -> None:
        self.has_lost_a_call = False
        self._algorithms = Algorithms(Group(0, 1, [], wait_at_most(None)), "", [""])

    def issue(self, request: Request, tensors: list[Tensor], finish: Finish[T]) -> Call[T]:
        call, alone = Call(request, tensors, finish), (replace(request, ranks=()),)
        with torch.no_grad():
            call.result = finish(self._algorithms.move(alone, tensors), Order(0, alone, 0))
        call.done.set()
        return call

    def wait(self, call: Call[T]) -> T:
        call.done.wait()
        if call.error:
            self.has_lost_a_call |= isinstance(call.error, PeerLostError)
            raise call.error
        return call.result

    def expect_calls_from(self, thread: threading.Thread) -> None:
        """While several such threads live, one's wait does not mean that the rank is blocked."""

    def close(self, *, linger: bool = False) -> None:
        """Returns once no other rank needs this one."""

    def abandon(self, reason: str) -> None:
        """Fail every call, now and later. Any thread may call this."""


class GroupEngine(Engine):
    is_alone = False

    def __init__(
        self,
        group: Group,
        links: list[Connection],
        host: str,
        nodes: list[str],
        limits: hub.StallLimits,
    ) -> None:
        """Collective. `links` are a second star among the members of `group`."""
        self.has_lost_a_call = False
        self.on_blame: Callable[[str], None] = lambda _: None
        """Runs on the engine's thread, if the others gave up waiting for this rank."""
        self.while_blocked: Callable[[], contextlib.AbstractContextManager[object]]
        self.while_blocked = contextlib.nullcontext
        self._algorithms = Algorithms(group, host, nodes)
        self._alarm = _Alarm()
        self._calls: dict[int, Call[object]] = {}
        self._by_name = weakref.WeakValueDictionary[object, Call[Any]]()
        self._serials = itertools.count()
        self._callers: set[threading.Thread] = set()
        self._ending: str | None = None
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._gpu_stream: torch.Stream | None = None
        group.wait_with(self._alarm.wait)
        for link in links:
            link.wait = self._alarm.wait
        if group.rank == 0:
            served, self._hub = (Connection(end, self._alarm.wait) for end in socket.socketpair())
            AbortableWork(lambda: hub.serve([served, *links], limits))
        else:
            (self._hub,) = links
        self._worker = AbortableWork(self._work)

    def issue(self, request: Request, tensors: list[Tensor], finish: Finish[T]) -> Call[T]:
        self.expect_calls_from(threading.current_thread())
        with self._sending:  # The hub must get them in the order of their serials.
            call = Call(replace(request, serial=next(self._serials)), tensors, finish)
            with self._lock:
                if self._ending is not None:
                    call.fail(_lost(request, self._ending))
                    return call
                self._claim_name(call)
                self._calls[call.request.serial] = call  # type: ignore[assignment]
            self._send(call.request)
        return call

    def wait(self, call: Call[T]) -> T:
        if not call.done.wait(_BLOCKED_AFTER):
            self.expect_calls_from(threading.current_thread())
            with self._sending:
                if sum(t.is_alive() for t in self._callers) < 2:  # No other might end the wait.
                    self._send(Blocked(call.request.serial))
            with self.while_blocked():
                call.done.wait()
        return super().wait(call)

    def expect_calls_from(self, thread: threading.Thread) -> None:
        # Those that Python did not start, TensorFlow's and autograd's, work for one that it did.
        if thread not in self._callers and not isinstance(thread, threading._DummyThread):
            with self._sending:
                self._callers = {thread, *(t for t in self._callers if t.is_alive())}

    def close(self, *, linger: bool = False) -> None:
        with self._sending:
            self._send(Goodbye(linger))
        while not self._worker.done.wait(0.05) and not self._alarm.has_rung:
            pass

    def abandon(self, reason: str) -> None:
        self._end(reason)
        if self._alarm.ring():
            self._algorithms.close()
            self._hub.hang_up()

    def _claim_name(self, call: Call[Any]) -> None:
        if (request := call.request).must_be_unique:
            key = request.kind, request.ranks, request.name
            if (earlier := self._by_name.get(key)) and earlier.request.serial in self._calls:
                raise UsageError(
                    f"{request.describe()} is under way already; give each tensor a name of its "
                    "own, or synchronize the first"
                )
            self._by_name[key] = call

    def _send(self, message: ToHub) -> None:
        with contextlib.suppress(OSError):  # The engine's thread will find the link broken.
            self._hub.send(message)

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ending = self._ending or reason
            while self._calls:
                call = self._calls.popitem()[1]
                call.fail(_lost(call.request, self._ending))

    def _work(self) -> None:
        reason = "rank 0 was lost"
        try:
            while not isinstance(message := self._hub.receive(FromHub, SIZE_LIMIT), Closing):
                if isinstance(message, Refusal):
                    self._refuse(message)
                    continue
                reason = "another rank was lost"
                self._carry_out(message)
                reason = "rank 0 was lost"
            self._end(message.reason)
            if message.is_to_blame:
                self.on_blame(message.reason)
            if message.is_orderly:
                # Gloo drops what it has yet to deliver when it closes, so all finish first.
                self._hub.socket.shutdown(socket.SHUT_WR)
                self._hub.receive(None)
        except ConnectionError:
            pass
        except Exception as error:
            reason = f"it raised {error!r}"
        self.abandon(reason)

    def _refuse(self, refusal: Refusal) -> None:
        with self._lock:
            if call := self._calls.pop(refusal.serial, None):
                call.fail((PeerLostError if refusal.is_loss else ShoalError)(refusal.reason))

    def _carry_out(self, order: Order) -> None:
        if order.serial is None:
            zeros = [
                torch.zeros(
                    p.shape, dtype=dtype_named(p.dtype), device=self._gpu if p.on_gpu else "cpu"
                )
                for p in order.requests[0].parts
            ]
            self._algorithms.move(order.requests, zeros)
        elif call := self._calls.get(order.serial):
            with torch.no_grad(), self._after_the_caller(call):
                results = self._algorithms.move(order.requests, call.tensors)
                with self._lock:
                    if self._calls.pop(order.serial, None) is None:
                        return
                    try:
                        call.result = call.finish(results, order)
                    except Exception as error:
                        call.error = error
            call.done.set()

    @property
    def _gpu(self) -> torch.device:
        device = self._gpu_stream.device if self._gpu_stream else find_accelerator()
        assert device is not None
        return device

    @contextlib.contextmanager
    def _after_the_caller(self, call: Call[object]) -> Iterator[None]:
        """On a GPU: beside the caller's later kernels, and after its earlier ones."""
        if call.stream is None or call.issued is None:
            yield
            return
        stream = self._gpu_stream = self._gpu_stream or torch.Stream(call.stream.device)
        stream.wait_event(call.issued)
        with stream:
            yield
        stream.synchronize()


class _Alarm:
    """Ends every wait of an engine's threads."""

    def __init__(self) -> None:
        self._wakeup = linux.close_with(self, os.eventfd(0, os.EFD_CLOEXEC))
        self._once = threading.Lock()

    @property
    def has_rung(self) -> bool:
        return self._once.locked()

    def ring(self) -> bool:
        """True for the first to ring."""
        is_first = self._once.acquire(blocking=False)
        os.eventfd_write(self._wakeup, 1)
        return is_first

    def wait(self, fd: int, event: int) -> None:
        poller = select.poll()
        poller.register(fd, event)
        poller.register(self._wakeup, select.POLLIN)
        if self._wakeup in dict(poller.poll()):
            raise ConnectionAbortedError("the group was given up")


def _lost(request: Request, reason: str) -> PeerLostError:
    subject = request.describe()
    is_named = reason.startswith(f"{subject} has waited")
    return PeerLostError(reason if is_named else f"{subject} cannot complete: {reason}")

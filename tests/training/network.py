"""An in-memory network, on which replicas take turns as greenlets."""

import greenlet

from shoal.common.control.connection import Connection
from shoal.training.replica.link import Link


def block_until(condition):
    """Hands the turn back to the scheduler, which gives it again once `condition()` holds."""
    greenlet.getcurrent().parent.switch(condition)


class End(Connection):
    """Of a connection. What is written can be read at once, but the reader needs a turn."""

    def __init__(self, process, wait):
        self.process, self.wait = process, wait
        self.inbox, self.is_closed = bytearray(), False
        self.other = self

    def write(self, data):
        sent = self.process.before_message(self, bytes(data))
        if self.is_closed or self.other.is_closed:
            raise BrokenPipeError("the connection was closed")
        self.other.inbox += sent
        self.process.after_message()

    def read_into(self, target):
        while target:
            if count := min(len(self.inbox), len(target)):
                target[:count], target = self.inbox[:count], target[count:]
                del self.inbox[:count]
            elif self.is_closed or self.other.is_closed:
                raise ConnectionResetError("the connection was closed")
            else:
                self.wait(lambda: self.inbox or self.is_closed or self.other.is_closed, 0)

    def close(self):
        self.is_closed = True


class Listener:
    """Stands in for a PeerListener. A hub's port is its process's number."""

    def __init__(self, process, processes):
        self._process, self._processes = process, processes
        self.ends, self._arrivals = [], {}

    def connect(self, assignment, wait):
        generation, others = assignment.generation, range(1, assignment.size)
        if assignment.rank == 0:
            wait(lambda: all((generation, rank) in self._arrivals for rank in others), 0)
            return [self._arrivals.pop((generation, rank)) for rank in others]
        hub = self._processes[assignment.hub[1]]
        if hub.has_ended:
            raise ConnectionRefusedError("nobody listens there")
        ours, theirs = End(self._process, wait), End(hub, wait)
        ours.other, theirs.other = theirs, ours
        self.ends.append(ours)
        hub.listener.ends.append(theirs)
        hub.listener._arrivals[generation, assignment.rank] = theirs
        return [ours]


class SimulatedLink(Link):
    """In place of a descriptor, its waits take a condition."""

    def __init__(self):
        super().__init__()
        self.assignment = None

    def note(self, text):
        pass

    def wait_for(self, wanted, if_orphaned=None):
        block_until(lambda: self.assignment and wanted(self.assignment))
        return self.assignment

    def wait_unless(self, is_moot):
        def wait(is_ready, _):
            block_until(lambda: is_ready() or (self.assignment and is_moot(self.assignment)))
            if not is_ready():
                raise ConnectionAbortedError("a member was lost")

        return wait

"""An in-memory network, on which replicas take turns as greenlets."""

from collections import defaultdict, deque

import greenlet
import torch

from shoal.common.control.connection import Connection
from shoal.distributed.shard_group import ShardGroup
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


def join_shards(processes):
    """A ShardGroup for each."""
    first, links = processes[0], [[] for _ in processes]
    for shard, other in enumerate(processes[1:], start=1):
        ours, theirs = End(first, None), End(other, None)
        ours.other, theirs.other = theirs, ours
        for place, end in ((0, ours), (shard, theirs)):
            links[place].append(end)
            end.process.listener.ends.append(end)
    groups = [ShardGroup(shard, len(processes), own) for shard, own in enumerate(links)]
    for group in groups:
        group.wait_with(lambda is_ready, _: block_until(is_ready))
    return groups


class Listener:
    """Stands in for a PeerListener. A leader's port is its process's number."""

    def __init__(self, process, processes):
        self._process, self._processes = process, processes
        self.port, self.ends, self._arrivals = process.number, [], {}

    def connect(self, assignment, wait):
        generation, others = assignment.generation, range(1, assignment.size)
        if assignment.rank == 0:
            wait(lambda: all((generation, rank) in self._arrivals for rank in others), 0)
            return [self._arrivals.pop((generation, rank)) for rank in others]
        ours, leader = self._dial(assignment, wait)
        leader.listener._arrivals[generation, assignment.rank] = ours.other
        return [ours]

    def dial_out_of_band(self, assignment, wait):
        ours, leader = self._dial(assignment, wait)
        ours.other.wait = lambda is_ready, _: block_until(is_ready)
        leader.world.running = leader
        leader.listener.on_out_of_band(ours.other)
        leader.world.running = self._process
        return ours

    def _dial(self, assignment, wait):
        leader = self._processes[assignment.leader[1]]
        if leader.has_ended:
            raise ConnectionRefusedError("nobody listens there")
        ours, theirs = End(self._process, wait), End(leader, wait)
        ours.other, theirs.other = theirs, ours
        self.ends.append(ours)
        leader.listener.ends.append(theirs)
        return ours, leader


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


class Transport:
    """Stands in for gloo. Values are read as late as they can be, which is when both sides have
    asked and one waits, so whoever writes to them too soon is found out."""

    name = "memory"

    def __init__(self, world, group, peers, *_):
        self.peers, self.has_channels = peers, world.has_channels
        self._process, self._rank, self.is_closed = world.running, group.rank, False
        self._ends = world.transports[group.share(id(self), int)[0]]
        self._ends[group.rank], self._posted = self, defaultdict(deque)
        self._process.listener.ends.append(self)
        group.barrier()

    def swap(self, sends, receives, channel=0):
        channel *= self.has_channels
        if sends:
            self._process.before_message(self, b"", rarity=4)
        posts = [(s.peer, "out", [s.values]) for s in sends]
        for peer, _, piece, into in receives:
            memory = torch.full([piece.stop - piece.start], 255, dtype=torch.uint8)
            posts.append((peer, "in", [memory.view(piece.dtype) if into is None else into]))
        inboxes = [box[0] for _, way, box in posts if way == "in"]
        for peer, way, box in posts:
            self._posted[peer, way, channel].append(box)
        self._process.after_message()

        def arrival():
            for peer, way, box in posts:
                ends = (self, self._ends[peer]) if way == "out" else (self._ends[peer], self)
                self._deliver(*ends, channel, box)
            return inboxes

        return arrival

    def drain(self, on_progress):
        pass

    def close(self):
        self.is_closed = True

    @staticmethod
    def _deliver(sender, receiver, channel, box):
        """A box is emptied once its values have moved."""
        sent = sender._posted[receiver._rank, "out", channel]
        asked = receiver._posted[sender._rank, "in", channel]

        def is_broken():
            return sender.is_closed or receiver.is_closed

        def can_move():
            return sent and asked and not (sender._process.is_frozen or receiver._process.is_frozen)

        while box:
            if is_broken():
                raise ConnectionResetError("the connection was closed")
            if can_move():
                source, target = sent.popleft().pop(), asked.popleft().pop()
                assert source.nbytes == target.nbytes, "a send does not match its receive"
                target.view(torch.uint8).copy_(source.view(torch.uint8))
            else:
                block_until(lambda: not box or is_broken() or can_move())


class Work:
    """Stands in for an AbortableWork."""

    def __init__(self, world, work):
        self._is_done, self._error = False, None
        world.running.spawn(lambda: self._run(work))

    def result(self, wait, progress):
        wait(lambda: self._is_done, 0)
        if self._error:
            raise self._error

    def _run(self, work):
        try:
            work()
        except ConnectionError as error:
            self._error = error
        self._is_done = True


class Queue(deque):
    put = deque.append

    def empty(self):
        return not self

    def get(self):
        if not self:
            block_until(lambda: self)
        return self.popleft()

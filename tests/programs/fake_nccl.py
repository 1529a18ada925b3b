"""Makes the CPU's replicas take NCCL's path, over a backend that holds them to NCCL's rules."""

import types

import rig
import torch.distributed as dist

from shoal.distributed import devices, process_group


class Work:
    """As with NCCL, the first `wait` says nothing of an error, and leaves the values garbled."""

    def __init__(self, backend, works, inboxes):
        self._backend, self._works, self._inboxes = backend, works, inboxes
        self._has_failed, self._was_polled = False, False

    def wait(self):
        while self._works:
            self._works.pop().wait()
        if self._was_polled and self._has_failed:
            raise dist.DistBackendError("a connection was reset")
        is_due = rig.current_step == 2 and any(box.nbytes > 8 for box in self._inboxes)
        if is_due and rig.once("network error"):
            self._has_failed = True
            for inbox in self._inboxes:
                inbox.zero_()
        self._inboxes = []

    def is_completed(self):
        was_polled, self._was_polled = self._was_polled, True
        return was_polled


class Backend:
    supports_coalescing = True

    @staticmethod
    def Options():
        return types.SimpleNamespace(config=types.SimpleNamespace(blocking=None))

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0
        self._group, self._connected, self._is_set_up = None, set(), False
        self._others = set(range(size)) - {rank}
        gloo = dist.ProcessGroupGloo._Options()
        gloo._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, gloo)

    def eager_connect_single_device(self, device):
        pass

    def _start_coalescing(self):
        self._group = [], []

    def send(self, tensors, peer, tag):
        assert peer in self._connected or not self._is_set_up, "it would allocate in a step"
        self._connected.add(peer)
        self._group[0].append(self._gloo.send(tensors, peer, 0))

    def recv(self, tensors, peer, tag):
        self._group[0].append(self._gloo.recv(tensors, peer, 0))
        self._group[1].extend(tensors)

    def _end_coalescing(self):
        assert self._connected == self._others, "a pair would connect in a step"
        group, self._group, self._is_set_up = self._group, None, True
        return Work(self, *group)

    def abort(self):
        rig.record(event="abort")
        backend = types.SimpleNamespace(_backend=self._gloo, peers=self._connected)
        process_group.ProcessGroupTransport._hang_up(backend)


devices.BACKENDS["cpu"], dist.ProcessGroupNCCL = "nccl", Backend

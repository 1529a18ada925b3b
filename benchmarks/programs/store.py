"""A TCPStore that listens on loopback only. Run as a program, it serves until it is killed."""

import signal
import socket
import sys

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from benchmarks.processes import LOOPBACK


def host(port: int = 0) -> TCPStore:
    # Given only an address, TCPStore listens on every interface.
    listener = socket.create_server((LOOPBACK, port))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect(port: int) -> TCPStore:
    return TCPStore(LOOPBACK, port)


if __name__ == "__main__":
    served = host(int(sys.argv[1]))
    signal.pause()

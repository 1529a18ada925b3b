"""python -m shoal.common.spawn warm|cold|template FD PARENT [COMMAND...]

COMMAND is not read: it makes forked replicas look like themselves in `ps`.
"""

import socket
import sys

from shoal.common import linux
from shoal.common.spawn import server, warm


def main(role: str, fd: str, parent: str, *_command: str) -> None:
    server.ignore_stop_signals()
    if role == "template":
        linux.die_with_parent(int(parent))
    if role != "cold":
        warm.preload()
    serve = server.serve_job if role == "template" else server.serve_agent
    warm.run(serve(socket.socket(fileno=int(fd))))


main(*sys.argv[1:])

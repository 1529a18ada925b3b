"""python capture.py FILE keeps every frame that passes the test bed's switch, where it is run."""

import socket
import sys
from pathlib import Path

EVERY_PROTOCOL, SO_RCVBUFFORCE = 3, 33

if __name__ == "__main__":
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 28)
    with Path(sys.argv[1]).open("wb", buffering=0) as file:
        while True:
            file.write(tap.recv(1 << 17))

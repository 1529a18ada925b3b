"""stub.py ADDRESS MODULE [ARGUMENT...]

Has the server run a module in this process's place. It imports no more than is built in.
"""

import _socket
import marshal
import posix
import sys

listed = [int(name) for name in posix.listdir("/proc/self/fd")]
fds = [fd for fd in listed if posix.access(f"/proc/self/fd/{fd}", 0, follow_symlinks=False)]
server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
server.connect(f"\0{sys.argv[1]}")
request = marshal.dumps((sys.argv[2:], posix.environ, posix.getcwd(), posix.umask(0), fds))
rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
server.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
if (status := int(server.recv(16))) < 0:
    posix.kill(posix.getpid(), -status)
posix._exit(status)

"""The launcher's port for workers and clients: files, a worker's orders, and users' requests."""

import contextlib
import os
import socket
import threading

from shoal.client.folder_job import FolderJob
from shoal.common.control import wire
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.messages import Abort, GetSpec, GetStacks, Reply, Resume, Scale
from shoal.common.job.spec import POD_ADDRESS_VARIABLE, JobSpec
from shoal.common.job.store import JobFolder
from shoal.common.network import LOOPBACK, callers, listen, outside_addresses
from shoal.errors import ShoalError, UsageError
from shoal.kubernetes.fileserver.protocol import PAYLOAD, FileRequest
from shoal.kubernetes.fileserver.server import FileServer
from shoal.kubernetes.names import FILESERVER_PORT
from shoal.kubernetes.pod.desired_state import DesiredState

_Request = FileRequest | GetSpec | GetStacks | Scale | Resume | Abort
_SENDERS_TIME = 300.0
_BLOCKS_TIME = 30.0


def receive_payload(folder: JobFolder, file_server: FileServer) -> None:
    """Before the job begins, from the client that has submitted it."""
    path, token = folder.path / PAYLOAD, folder.read_record().token
    with listen(LOOPBACK, FILESERVER_PORT) as listener:
        listener.settimeout(_SENDERS_TIME)
        while not path.exists():
            try:
                sock, _ = listener.accept()
            except TimeoutError:
                raise UsageError(
                    "its function or model never came, as the process that submitted it has "
                    "gone; delete the job, and submit it again"
                ) from None
            with sock, contextlib.suppress(OSError):
                caller = _admit(sock, token)
                caller.wait = wait_at_most(_BLOCKS_TIME)  # It may have dialled anew.
                while not path.exists():
                    caller.send(file_server.answer(caller.receive(FileRequest)))


def serve(job: FolderJob, desired_state: DesiredState, file_server: FileServer) -> None:
    """In threads of its own."""
    token = job.folder.read_record().token

    def answer(request: _Request) -> object:
        if isinstance(request, GetSpec):
            return _spec_for(job.folder, request.attempt)
        if not isinstance(request, GetStacks | Scale | Resume | Abort):
            return file_server.answer(request)
        try:
            if isinstance(request, GetStacks):
                return Reply(text=job.stacks())
            desired_state.grant(request)
        except ShoalError as error:
            return Reply.refusing(error)
        return Reply()

    def converse(sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            caller = _admit(sock, token)
            while True:
                caller.send(answer(caller.receive(_Request)))

    def accept(listener: socket.socket) -> None:
        for sock in callers(listener):
            threading.Thread(target=converse, args=(sock,), daemon=True).start()

    # The job's Service leads to the pod's address, and a forwarded port to loopback.
    for host in {os.environ.get(POD_ADDRESS_VARIABLE) or outside_addresses()[0], LOOPBACK}:
        listener = listen(host, FILESERVER_PORT)
        threading.Thread(target=accept, args=(listener,), daemon=True).start()


def _admit(sock: socket.socket, token: str) -> Connection:
    caller = Connection(sock, wait_at_most(wire.HANDSHAKE_TIMEOUT))
    caller.admit(token)
    caller.wait = wait_at_most(None)
    caller.notice_a_dead_host()
    return caller


def _spec_for(folder: JobFolder, attempt: int) -> JobSpec | None:
    term = folder.read_term()
    is_awaited = term and any(w.attempt == attempt and not w.process for w in term.workers)
    return folder.read_record().spec if is_awaited else None

"""What a connection between hosts shows to, and takes from, whoever is on its path."""

import asyncio
import contextlib
import random
import resource
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from shoal.common import network
from shoal.common.control import tls, wire
from shoal.common.control.connection import Connection, wait_at_most
from shoal.common.control.stream import Stream

TOKEN, SECRET = "this job's token", b"nobody else may read this"


class Tapped(socket.socket):
    """Keeps what is sent through it, after `alter` has had its way."""

    sent = b""

    def alter(self, data):
        return data

    def send(self, data, flags):
        count = super().send(self.alter(bytes(data)), flags)
        self.sent += bytes(data[:count])
        return count


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def ends():
    """The client takes its socket for a tunnel to another host."""
    pair = [Connection(Tapped(fileno=s.detach()), wait_at_most(30)) for s in socket.socketpair()]
    yield pair
    for end in pair:
        end.close()


def meet(threads, client, server, token=TOKEN):
    """Both ends are done when this returns or raises, so their taps are complete."""

    def admit():
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(server.hang_up)
            server.admit(TOKEN)
            on_failure.pop_all()

    admitted = threads.submit(admit)
    try:
        client.introduce(token)
    except Exception:
        client.socket.shutdown(socket.SHUT_WR)
        admitted.exception()
        raise
    admitted.result()


def test_nothing_is_readable_while_both_ends_send_and_receive_at_once(threads, ends):
    meet(threads, *ends)
    chance = random.Random(0)
    messages = [SECRET * chance.choice((0, 1, 655, 656, 12_000)) for _ in range(40)]
    said = [threads.submit(lambda end=end: [end.send(each) for each in messages]) for end in ends]
    heard = [threads.submit(lambda end=end: [end.receive(bytes) for _ in messages]) for end in ends]
    assert [each.result() for each in heard] == [messages] * 2
    for sender in said:
        sender.result()  # A tap records after it sends.
    assert not any(SECRET in end.socket.sent or TOKEN.encode() in end.socket.sent for end in ends)


def test_a_python_without_memfd_create_can_encrypt(threads, ends, monkeypatch):
    monkeypatch.delattr("os.memfd_create")
    tls._context.cache_clear()
    meet(threads, *ends)
    ends[0].send(SECRET)
    assert ends[1].receive(bytes) == SECRET


def test_a_message_that_has_left_the_socket_is_not_overlooked(threads, ends):
    meet(threads, *ends)
    client, server = ends
    for number in range(2):
        client.send(number)
    assert [(server.receive(int), server.has_unread) for _ in range(2)] == [(0, True), (1, False)]


def test_an_altered_message_ends_the_connection(threads, ends):
    meet(threads, *ends)
    client, server = ends
    client.socket.alter = lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:]
    client.send(SECRET)
    with pytest.raises(wire.ProtocolError, match="TLS failed"):
        server.receive(bytes)


def test_a_stranger_gets_nothing_that_was_made_from_the_token(threads, ends):
    with pytest.raises(wire.TokenError):
        meet(threads, *ends, token="another job's")
    assert ends[1].socket.sent[wire.GREETING_SIZE + wire.NONCE_SIZE :] == wire.REFUSAL


def test_the_wish_for_tls_cannot_be_struck_out(threads, ends):
    ends[0].socket.alter = lambda data: data.replace(b"use TLS", b"on host")
    with pytest.raises(wire.TokenError):
        meet(threads, *ends)


@pytest.mark.parametrize("impostor", ["client", "server"])
def test_another_jobs_certificate_is_refused(threads, ends, monkeypatch, impostor):
    """As from one who has relayed the proofs, and itself accepts any certificate."""
    real = tls._context

    def context(token, side):
        if side != impostor:
            return real(token, side)
        forged = real.__wrapped__("another job's", side)
        forged.load_verify_locations(cadata=tls._certify(token)[0].decode())
        return forged

    monkeypatch.setattr(tls, "_context", context)
    with pytest.raises(wire.ProtocolError, match="certificate verify failed"):
        meet(threads, *ends)


def test_an_earlier_version_is_named_at_once(ends):
    ends[1].write(bytes(16))  # It answered with a bare nonce.
    with pytest.raises(wire.ProtocolError, match="another version"):
        ends[0].introduce(TOKEN)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_an_event_loop_takes_tls_on_every_interface(host):
    async def echo(*pipes):
        with contextlib.closing(Stream(*pipes)) as stream:
            await stream.admit(TOKEN)
            stream.send((stream.local_host, await stream.receive(bytes)))

    def call(port):
        sock = Tapped(fileno=socket.create_connection((host, port)).detach())
        with contextlib.closing(Connection(sock, wait_at_most(30))) as client:
            client.introduce(TOKEN)
            client.send(SECRET * 10_000)
            return client.receive(tuple[str, bytes]), SECRET in sock.sent

    async def main():
        listener = network.listen(network.EVERY_INTERFACE, 0)
        async with await asyncio.start_server(echo, sock=listener):
            return await asyncio.to_thread(call, listener.getsockname()[1])

    assert asyncio.run(main()) == ((host, SECRET * 10_000), False)


ON_ONE_HOST = """import sys, threading
from shoal.common import network
from shoal.common.control.connection import Connection, wait_at_most
listener, wait = network.listen(network.LOOPBACK, 0), wait_at_most(30)
threading.Thread(target=lambda: Connection(listener.accept()[0], wait).admit("x")).start()
Connection.dial(listener.getsockname(), "x", wait)
print({"ssl", "cryptography"} & set(sys.modules))"""


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@pytest.mark.parametrize("pair", [socket.socketpair, tcp_pair])
@pytest.mark.parametrize("is_answered", [False, True])
def test_a_peers_last_messages_outlast_its_reset(pair, is_answered):
    async def listen(ours, theirs):
        reader, writer = await asyncio.open_connection(sock=ours)
        stream = Stream(reader, writer)
        stream.send("left unread, which makes a reset of the closing")
        select.select([theirs], [], [])
        theirs.sendall(wire.frame("one") + wire.frame("two"))
        theirs.close()
        hang_up = select.poll()
        hang_up.register(ours, select.POLLHUP)
        hang_up.poll()
        if is_answered:
            stream.send("too late")
        with contextlib.suppress(OSError):
            await writer.wait_closed()
        assert [await stream.receive(str), await stream.receive(str)] == ["one", "two"]
        with pytest.raises(ConnectionResetError):
            await stream.receive(str)

    asyncio.run(listen(*pair()))


def test_one_host_pays_nothing_for_it():
    assert subprocess.check_output([sys.executable, "-c", ON_ONE_HOST], text=True) == "set()\n"


def test_a_listener_outlasts_a_lack_of_descriptors(monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    free_some = mock.Mock(
        side_effect=lambda _: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    )
    monkeypatch.setattr(network, "time", mock.Mock(sleep=free_some))
    with network.listen(network.LOOPBACK, 0) as listener:
        callers = network.callers(listener)
        with socket.create_connection(listener.getsockname()) as dialler:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
            with next(callers) as caller:
                assert (caller.getpeername(), free_some.call_count) == (dialler.getsockname(), 1)
        listener.shutdown(socket.SHUT_RDWR)
        assert list(callers) == []

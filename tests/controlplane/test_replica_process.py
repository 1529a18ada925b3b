"""What an agent makes of a process's last messages."""

import asyncio
import socket

from shoal.common.control import wire
from shoal.common.control.messages import Note, Phase, ReplicaStatus
from shoal.common.control.stream import Stream
from shoal.controlplane.agent.process import ReplicaProcess
from shoal.errors import EXIT_DEPARTED


def test_they_are_read_before_its_exit_is_reported_though_the_coordinator_lags():
    notes, forwarded = [Note(text) for text in "abc"], []

    async def run():
        is_held_up = asyncio.Event()

        async def forward(message):
            forwarded.append(message)
            is_held_up.set()
            await asyncio.Event().wait()

        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(b"".join(map(wire.frame, [*notes, ReplicaStatus(phase=Phase.GONE)])))
        link = Stream(*await asyncio.open_connection(sock=ours))
        process = ReplicaProcess(1, 0, None, None, lambda: None, forward)
        serving = asyncio.create_task(process.serve(link))
        await is_held_up.wait()
        assert forwarded == notes[:1]
        await process.on_ended(EXIT_DEPARTED)
        assert (forwarded, process.report().status) == (notes, ReplicaStatus(phase=Phase.GONE))
        await serving
        link.close()

    asyncio.run(run())

"""Waiting on an event loop."""

import asyncio
import contextlib


async def wait_for_event(event: asyncio.Event, timeout: float) -> None:
    """Returns in either case. Python 3.11's `asyncio.wait_for` can swallow a cancellation."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()

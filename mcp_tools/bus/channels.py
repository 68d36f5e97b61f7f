"""The bus for many workers: the default Channels layer, with one channel for each process."""

import asyncio
from functools import cache
from typing import TYPE_CHECKING, Any

from channels import DEFAULT_CHANNEL_LAYER
from channels.layers import channel_layers

from mcp_tools.threads.coroutines import wait_for

if TYPE_CHECKING:
    from mcp_tools.bus import Receiver

GROUP = "mcp_tools"
# Membership expires, and a restart of Redis forgets it, so it is renewed this often.
RENEWAL_INTERVAL = 1
SEND_TIMEOUT = 5


def send(topic: str, payload: str) -> None:
    wait_for(_send({"type": "mcp.message", "topic": topic, "payload": payload}))


def receive(receiver: "Receiver") -> None:
    wait_for(_receive(receiver))


async def _send(message: dict[str, str]) -> None:
    async with asyncio.timeout(SEND_TIMEOUT):
        try:
            await _sender().group_send(GROUP, message)
        except Exception:  # The first use of a connection after Redis restarts fails.
            _sender.cache_clear()
            await _sender().group_send(GROUP, message)


async def _receive(receiver: "Receiver") -> None:
    layer = _make_layer()
    channel = await layer.new_channel()

    async def relay() -> None:
        while True:
            message = await layer.receive(channel)
            receiver.deliver(message["topic"], message["payload"])

    await layer.group_add(GROUP, channel)
    relaying = asyncio.create_task(relay())
    while sources := receiver.wanted():
        receiver.connected(sources)
        if (await asyncio.wait([relaying], timeout=RENEWAL_INTERVAL))[0]:
            relaying.result()
        await layer.group_add(GROUP, channel)
    await layer.group_discard(GROUP, channel)


def _make_layer() -> Any:
    """An instance of our own, so that tuning it leaves the project's consumers alone."""
    layer = channel_layers.make_backend(DEFAULT_CHANNEL_LAYER)
    # channels-redis blocks for 5 s, which is just when redis-py 8 gives up on a silent socket.
    layer.brpop_timeout = 1
    layer.capacity = 10_000  # Past this many unread messages, the layer drops new ones.
    return layer


_sender = cache(_make_layer)

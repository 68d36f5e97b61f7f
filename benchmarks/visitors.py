"""Clients that hold a conversation, or vanish in the middle of one.

Each is given a lasting connection, and opens a second one to lose.
"""

import asyncio
from contextlib import closing

from benchmarks.wire import JSON, Client, expect, value_of

_ASK: JSON = {"name": "confirm", "arguments": {}}


async def answer_question(client: Client) -> None:
    events = (await client.send("tools/call", _ASK)).events()
    question = await anext(events)
    with closing(await client.sibling()) as other:
        await other.post({"id": question["id"], "result": {"action": "accept", "content": {}}})
    expect([value_of(message["result"]) async for message in events], [True])


async def vanish_mid_body(client: Client) -> None:
    with closing(await client.sibling()) as other:
        params = {"name": "add", "arguments": {"a": "1" * 20_000, "b": 2}}
        other.write(other.encode("tools/call", params, 1)[:-10_000])
        await asyncio.sleep(0.02)  # So that the server is already waiting for the rest.


async def vanish_mid_listen(client: Client) -> None:
    with closing(await client.sibling()) as other:
        await other.listen()


async def vanish_mid_progress(client: Client) -> None:
    with closing(await client.sibling()) as other:
        params = {"name": "report_progress", "arguments": {}, "_meta": {"progressToken": 1}}
        events = (await other.send("tools/call", params)).events()
        expect((await anext(events)).get("method"), "notifications/progress")


async def vanish_mid_question(client: Client) -> None:
    with closing(await client.sibling()) as other:
        events = (await other.send("tools/call", _ASK)).events()
        expect((await anext(events)).get("method"), "elicitation/create")

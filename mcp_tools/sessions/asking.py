"""Putting questions to a client that can be sent requests, over either transport."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from mcp_tools.conf import get_settings
from mcp_tools.protocol import JSON
from mcp_tools.protocol.messages import encode_request


class Questionnaire:
    """One round's questions. The transport collects the replies, under the ids of the requests."""

    def __init__(self, questions: dict[str, JSON], send: Callable[[bytes], None]) -> None:
        self._questions, self._send = questions, send
        self.names = {f"ask-{secrets.token_hex(12)}": name for name in questions}  # By id.
        self.replies: dict[str, JSON | None] = {}

    @asynccontextmanager
    async def asked(self) -> AsyncIterator[None]:
        """Wait inside this, which raises TimeoutError. What is left unanswered is withdrawn."""
        try:
            for id, name in self.names.items():
                question = self._questions[name]
                self._send(encode_request(question["method"], question["params"], id))
            async with asyncio.timeout(get_settings().ASK_TIMEOUT):
                yield
        finally:
            for id in self.unanswered():
                self._send(encode_request("notifications/cancelled", {"requestId": id}))

    def unanswered(self) -> list[str]:
        return [id for id in self.names if id not in self.replies]

    def answers(self) -> dict[str, JSON | None]:
        return {name: self.replies[id] for id, name in self.names.items()}

"""Several messages in one, which only the oldest revision allows."""

from collections.abc import Awaitable, Callable

from mcp_tools.protocol.errors import InvalidRequest, MCPError
from mcp_tools.protocol.messages import Message, Request, encode_error
from mcp_tools.protocol.revisions import Revision


def check(revision: Revision) -> None:
    if not revision.has_batches:
        raise InvalidRequest(f"Revision {revision.name} does not allow batches.")


async def answer(
    batch: list[Message | MCPError], answer_one: Callable[[Message], Awaitable[bytes | None]]
) -> bytes | None:
    responses: list[bytes | None] = []
    for message in batch:
        if isinstance(message, MCPError):
            responses.append(encode_error(None, message, null_id=True))
            continue
        try:
            if isinstance(message, Request) and message.method == "initialize":
                raise InvalidRequest("initialize cannot be part of a batch.")
            responses.append(await answer_one(message))
        except MCPError as error:
            if isinstance(message, Request) and message.id is not None:
                responses.append(encode_error(message.id, error))
    return b"[%s]" % b",".join(filter(None, responses)) if any(responses) else None

"""The Tasks extension, by which a stateless client follows a call that outlives its request."""

from mcp_tools.protocol import JSON
from mcp_tools.protocol.clients import Client
from mcp_tools.protocol.errors import InvalidParams, MissingCapability
from mcp_tools.protocol.revisions import Revision

EXTENSION = "io.modelcontextprotocol/tasks"


def has_tasks(revision: Revision, client: Client) -> bool:
    extensions = client.capabilities.get("extensions")
    return revision.has_tasks and isinstance(extensions, dict) and EXTENSION in extensions


def require_tasks(revision: Revision, client: Client) -> None:
    message = f"This request needs the extension {EXTENSION}, which the client does not offer."
    if not revision.has_tasks:
        raise InvalidParams(f"{message} It cannot be made from this client.")
    if not has_tasks(revision, client):
        needed: JSON = {"extensions": {EXTENSION: {}}}
        raise MissingCapability(message, data={"requiredCapabilities": needed})

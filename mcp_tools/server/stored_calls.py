"""A stored call as its caller may see it, which the Tasks extension and the two tools share."""

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.models import StoredCall
from mcp_tools.models.stored import Status
from mcp_tools.stored import heartbeats, recovery


def find_own(caller: Caller, call_id: str) -> StoredCall | None:
    """To anyone but its user, and to a token that could not have made it, it does not exist."""
    call = recovery.find(call_id)
    if call is None or (call.registry, call.user_id) != (caller.registry.key, caller.user_id):
        return None
    if Gate(caller).token_refusal(call.label, call.read_only):
        return None
    return call if caller.has_scope(write=not call.read_only) else None


def describe(call: StoredCall) -> str:
    """Where it stands, for a person or a model."""
    match call.status:
        case Status.AWAITING_APPROVAL:
            so_far = "The call has not finished." if call.has_run else "The call has not run."
            waiting = "It waits for someone else to approve it on the site."
            return f"{call.message} {so_far} {waiting}".strip()
        case Status.QUEUED:
            return "The call is waiting for a worker."
        case Status.RUNNING:
            progress = heartbeats.progress_of(call)
            return f"Progress: {progress}." if progress else "The call is running."
        case Status.INPUT_REQUIRED:
            return "The call has a question for the user."
    return call.message

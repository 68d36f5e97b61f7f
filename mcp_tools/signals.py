"""Signals for operators."""

from django.dispatch import Signal

__all__ = ["approval_requested", "rows_restored", "tool_called", "tool_finished"]

# A valid, confirmed call is about to run. Its transaction is open, and takes a receiver's writes
# with it. The sender is the Tool. Arguments: call_id, context, arguments (redacted).
tool_called = Signal()

# A call ended, whatever its outcome. Arguments: call_id, context, call (a ToolCall, saved if
# audited). The sender is None when the call named a tool that does not exist.
tool_finished = Signal()

# A call has begun to wait for approval. Arguments: call (a StoredCall).
approval_requested = Signal()

# An undo has committed, with none of Django's model signals. The sender is the model of one table.
# Arguments: keys (of the rows that were added, changed or deleted), using.
rows_restored = Signal()

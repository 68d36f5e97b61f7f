"""Signals for operators. Both are sent outside the tool's transaction, with the Tool as sender."""

from django.dispatch import Signal

# A valid, confirmed call is about to run. Arguments: call_id, context, arguments (redacted).
tool_called = Signal()

# A call ended, whatever its outcome. Arguments: call_id, context, call (a ToolCall, saved if
# audited). The sender is None when the call named a tool that does not exist.
tool_finished = Signal()

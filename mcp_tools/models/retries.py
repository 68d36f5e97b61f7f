"""Writing to the log again, if its connection has broken."""

from functools import partial

from mcp_tools.database import transactions
from mcp_tools.models.audit import ToolCall

reconnecting = partial(transactions.reconnecting, ToolCall)

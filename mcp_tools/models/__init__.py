from mcp_tools.models.audit import CallHistory, Change, Overview, Reversal, ToolCall
from mcp_tools.models.coordination import (
    BrowserState,
    Cancellation,
    Event,
    LostReply,
    PushedQuestion,
    RateCount,
    Session,
    SpentState,
    Subscription,
)
from mcp_tools.models.stored import Approval, Heartbeat, StoredCall, StoredFile
from mcp_tools.models.tokens import AccessToken, ConnectedApp
from mcp_tools.models.tool_settings import ToolSetting

__all__ = [
    "AccessToken",
    "Approval",
    "BrowserState",
    "CallHistory",
    "Cancellation",
    "Change",
    "ConnectedApp",
    "Event",
    "Heartbeat",
    "LostReply",
    "Overview",
    "PushedQuestion",
    "RateCount",
    "Reversal",
    "Session",
    "SpentState",
    "StoredCall",
    "StoredFile",
    "Subscription",
    "ToolCall",
    "ToolSetting",
]

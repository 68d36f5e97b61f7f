"""What `manage.py mcp cleanup` removes."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from mcp_tools.conf import get_settings
from mcp_tools.models import (
    Cancellation,
    Event,
    LostReply,
    PushedQuestion,
    RateCount,
    Session,
    SpentState,
    ToolCall,
)
from mcp_tools.models.audit import Change
from mcp_tools.models.base import primary
from mcp_tools.stored import recovery


def stale_rows() -> Iterator[tuple[str, QuerySet[Any]]]:
    yield "expired sessions", Session.expired()
    yield "bus messages", Event.expired()
    yield "unanswered questions", PushedQuestion.expired()
    yield "cancellations", Cancellation.expired()
    yield "spent request states and forms", SpentState.expired()
    yield "counts of rate limits", RateCount.expired()
    yield "lost replies", LostReply.expired()
    yield "results of stored calls", recovery.forgotten()
    if days := get_settings().AUDIT_RETENTION_DAYS:
        cutoff = timezone.now() - timedelta(days=days)
        # First, or each batch of calls would take all of its changes with it, under one lock.
        yield "recorded changes", primary(Change).filter(call__started_at__lt=cutoff)
        old = ToolCall.of_every_tenant().filter(started_at__lt=cutoff)
        yield f"calls older than {days} days", old

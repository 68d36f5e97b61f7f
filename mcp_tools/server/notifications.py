"""Puts changes on the bus, so that clients hear of them whichever worker they listen on."""

import asyncio
from typing import Any

from django.db import transaction
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver
from django.utils import timezone

from mcp_tools import bus
from mcp_tools.calls import catalog
from mcp_tools.declarations.registry import Registry, changed
from mcp_tools.models import Session, ToolSetting
from mcp_tools.protocol import JSON
from mcp_tools.sessions import store as sessions
from mcp_tools.threads import pool as threads

TOOLS_CHANGED = "notifications/tools/list_changed"


def registry_topic(key: str) -> str:
    return f"registry:{key}"


def session_topic(session: Session) -> str:
    return f"session:{session.digest}"


@receiver(changed)
def _registry_changed(sender: Registry, *, method: str, params: JSON, **kwargs: Any) -> None:
    topic, message = registry_topic(sender.key), {"method": method, "params": params}
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        bus.publish_on_commit(topic, message)
    else:  # Async code has no transaction to wait for, and must not block.
        threads.control().submit(bus.publish, topic, message)


@receiver([post_save, post_delete], sender=ToolSetting)
def _setting_changed(*, instance: ToolSetting, using: str, **kwargs: Any) -> None:
    tools_changed(instance.registry, using)


def tools_changed(registry_key: str, using: str) -> None:
    catalog.invalidate()
    transaction.on_commit(catalog.invalidate, using)
    message = {"method": TOOLS_CHANGED, "params": {}}
    bus.publish_on_commit(registry_topic(registry_key), message, using)


@receiver(post_delete, sender=Session)
def _session_ended(*, instance: Session, using: str, **kwargs: Any) -> None:
    sessions.forget(instance)
    if instance.expires_at > timezone.now():  # An expired one has no stream left to end.
        bus.publish_on_commit(session_topic(instance), {"ended": True}, using)

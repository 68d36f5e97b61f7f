"""Puts changes on the bus, so that clients hear of them whichever worker they listen on."""

from functools import partial
from typing import Any

from django.db import transaction
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver
from django.utils import timezone

from mcp_tools import bus, sessions, tenants
from mcp_tools.calls import catalog, effects
from mcp_tools.declarations import skills
from mcp_tools.declarations.registry import Registry, changed
from mcp_tools.models import Session, ToolSetting
from mcp_tools.protocol import JSON
from mcp_tools.threads import pool
from mcp_tools.threads.coroutines import running_loop

TOOLS_CHANGED = "notifications/tools/list_changed"
RESOURCES_CHANGED = "notifications/resources/list_changed"


def registry_topic(key: str) -> str:
    return f"registry:{key}"


@receiver(changed)
def _registry_changed(sender: Registry, *, method: str, params: JSON, **kwargs: Any) -> None:
    topic = registry_topic(sender.key)
    message: JSON = {"method": method, "params": params}
    if "uri" in params and (tenant := tenants.current()):
        message["tenant"] = tenant
    if running_loop():
        effects.when_kept(partial(pool.shared().submit, bus.publish, topic, message))
    else:
        bus.publish_on_commit(topic, message)


@receiver([post_save, post_delete], sender=ToolSetting)
def _setting_changed(*, instance: ToolSetting, using: str, **kwargs: Any) -> None:
    tools_changed(instance.registry, using)


def tools_changed(registry_key: str, using: str) -> None:
    catalog.invalidate()
    transaction.on_commit(catalog.invalidate, using)
    methods = [TOOLS_CHANGED]
    if any(skill.registry_key == registry_key for skill in skills.discover().skills):
        methods.append(RESOURCES_CHANGED)  # The switch may be a skill's.
    for method in methods:
        bus.publish_on_commit(registry_topic(registry_key), {"method": method, "params": {}}, using)


@receiver(post_delete, sender=Session)
def _session_ended(*, instance: Session, using: str, **kwargs: Any) -> None:
    if instance.expires_at > timezone.now():  # An expired one has no stream left to end.
        bus.publish_on_commit(sessions.topic_of(instance), {"ended": True}, using)

"""The tools as they stand now: what the code declares, with staff's overrides on top."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from django.core.signals import setting_changed
from django.db import connections, router
from django.dispatch import receiver
from pydantic_core import to_json

from mcp_tools import tenants
from mcp_tools.conf import get_settings
from mcp_tools.database.rows import require_tables
from mcp_tools.declarations import ui
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import APPROVE_CALL, Tool
from mcp_tools.exceptions import DeclarationError
from mcp_tools.models import ToolSetting
from mcp_tools.models.tool_settings import CALL_RULES, HINTS, INHERITED, IS_INHERITED, qualified
from mcp_tools.protocol import JSON, revisions
from mcp_tools.protocol.revisions import LATEST, Revision
from mcp_tools.protocol.schemas import portable
from mcp_tools.secrets.arguments import FORM_ARGUMENTS, SecretMap

MAX_AGE = 0.9  # So that a change reaches every worker within a second.

logger = logging.getLogger("mcp_tools")


class Entry:
    """One tool with its overrides applied."""

    parts: "Sequence[Entry]" = ()  # The tools that one call of a batch names.
    part_names = ""  # As they are stored: joined by spaces.

    def __init__(self, registry_key: str, tool: Tool, overrides: JSON) -> None:
        if tool.is_relay:  # Those of the call that it leads to apply.
            overrides = overrides | {name: INHERITED[name] for name in CALL_RULES}
        self.tool, self.overrides, self._registry_key = tool, overrides, registry_key
        self.label = qualified(registry_key, tool.name)
        self.enabled: bool = tool.enabled if overrides["enabled"] is None else overrides["enabled"]
        self.pinned: bool = tool.pinned if overrides["pinned"] is None else overrides["pinned"]
        self.hints = {
            **tool.annotations,
            **{key: overrides[name] for name, key in HINTS.items() if overrides[name] is not None},
        }
        # Staff can tighten what is enforced. Their hint alone never loosens it.
        self.read_only = tool.read_only and overrides["read_only"] is not False
        self.confirm = tool.confirm or overrides["confirm"]
        approval = tool.approval or overrides["approval"]
        # The approver's permission, or several joined by spaces.
        self.approval: str = APPROVE_CALL if approval is True else approval or ""
        self.is_deferrable = bool(self.approval or tool.background)
        self.is_deferred = bool(self.approval) or tool.background in (True, "required")
        self.is_rehearsed = tool.rehearse and bool(self.confirm or self.approval)
        self.throttle: str = overrides["throttle"] or tool.throttle
        self.is_atomic = not self.read_only if tool.atomic is None else tool.atomic
        self.time_limit = tool.time_limit
        # What a tool has done without a transaction stands, so there is nothing to hold back.
        self.is_rechecked = self.is_atomic or self.read_only
        settings = get_settings()
        self.is_audited = settings.AUDIT == "all" or (
            settings.AUDIT == "writes" and not self.read_only
        )
        self.records_changes = self.is_audited and settings.RECORD_CHANGES and not self.read_only
        self._offered_on: set[Revision] = set()
        self._encoded: dict[tuple[Revision, str | None], bytes | None] = {}

    def adapted(
        self, parts: "Sequence[Entry]" = (), *, approvals: Iterable[str] = (), **options: Any
    ) -> "Entry":
        """For one call alone: with other options, and these approvals besides its own."""
        approval = " ".join(sorted(set(" ".join([self.approval, *approvals]).split())))
        tool = replace(self.tool, approval=approval or False, **options)
        entry = Entry(self._registry_key, tool, self.overrides)
        entry.parts, entry.part_names = parts, " ".join(each.tool.name for each in parts)
        return entry

    def waive_consent(self) -> None:
        """For an adapted entry, whose call has turned out to have nothing to do."""
        self.approval, self.confirm, self.is_deferred, self.is_rehearsed = "", False, False, False

    def definition(self, revision: Revision, *, has_ui: bool = False) -> JSON | None:
        """Exactly what a client is sent, or None if this revision is not offered the tool."""
        if not self.is_offered_on(revision):
            return None
        definition = ui.definition(self.tool, has_ui=has_ui)
        if self.is_deferrable:  # Its first result may be only the call's status.
            definition.pop("outputSchema", None)
        if self.hints:
            definition["annotations"] = self.hints
        if self.overrides["title"]:
            definition["title"] = self.overrides["title"]
        if guidance := self.overrides["guidance"].replace("\r\n", "\n").strip():
            definition["description"] = f"{definition.get('description', '')}\n\n{guidance}".strip()
        if get_settings().PORTABLE_SCHEMAS:
            definition["inputSchema"] = portable(definition["inputSchema"])
            # An output schema is a promise. Sooner make none than one a null would break.
            if (output := definition.get("outputSchema")) and portable(output) != output:
                del definition["outputSchema"]
        return revisions.tool_definition(definition, revision)

    def encoded(self, revision: Revision, language: str | None) -> bytes | None:
        try:
            return self._encoded[revision, language]
        except KeyError:
            definition = self.definition(revision)
            encoded = to_json(definition, fallback=str) if definition else None
            return self._encoded.setdefault((revision, language), encoded)

    def is_offered_on(self, revision: Revision) -> bool:
        if revision in self._offered_on:
            return True
        try:
            self.tool.prepare()
        except DeclarationError:  # Only a viewset gets this far, and must not hide the others.
            logger.exception("The tool %r is hidden, as it cannot be described.", self.label)
            return False
        if self.tool.is_offered_on(revision):
            self._offered_on.add(revision)
        return revision in self._offered_on

    @cached_property
    def secrets(self) -> SecretMap:
        """Where its arguments hold secrets."""
        if not self.is_offered_on(LATEST):
            return SecretMap({})
        return SecretMap(self.with_form_arguments(self.tool.handler.contract.input_schema))

    def with_form_arguments(self, schema: JSON) -> JSON:
        names = getattr(self.tool.handler, "form_arguments", None)
        return schema if names is None else schema | {FORM_ARGUMENTS: names}


class Catalog:
    """A snapshot of the overrides. It lives on for as long as they stay the same."""

    def __init__(self, overrides: dict[tuple[str, str], JSON]) -> None:
        self.overrides = overrides
        self._entries: dict[tuple[str, Tool], Entry] = {}
        self._sorted: dict[str, tuple[list[Tool], list[Entry]]] = {}  # By the registry's key.

    def entry(self, registry: Registry, tool: Tool) -> Entry:
        if (key := (registry.key, tool)) not in self._entries:
            overrides = self.overrides.get((registry.key, tool.name), INHERITED)
            self._entries[key] = Entry(registry.key, tool, overrides)
        return self._entries[key]

    def entry_for(self, registry: Registry, tool: Tool, arguments: JSON) -> Entry:
        """As entry(), for a call. A few built-in tools take their rules from its arguments."""
        entry = self.entry(registry, tool)
        return tool.for_call(entry, self, registry, arguments) if tool.for_call else entry

    def find(self, registry: Registry, name: str) -> Entry | None:
        tool = registry.find_tool(name)
        return self.entry(registry, tool) if tool else None

    def entries(self, registry: Registry) -> list[Entry]:
        """The project's own, by name. A listing asks once for each built-in tool."""
        tools = list(registry.tools.values())
        known, entries = self._sorted.get(registry.key, ([], []))
        if known != tools:
            by_name = sorted(tools, key=lambda tool: tool.name)
            entries = [self.entry(registry, tool) for tool in by_name]
            self._sorted[registry.key] = tools, entries
        return entries.copy()

    def built_ins(self, registry: Registry) -> list[Entry]:
        return [self.entry(registry, tool) for tool in registry.built_ins.values()]

    def all_entries(self, registry: Registry) -> list[Entry]:
        return self.entries(registry) + self.built_ins(registry)


_NEVER = float("-inf")
_snapshots: dict[str, tuple[Catalog, float]] = {}  # By tenant, with when the query for it began.
_changed_at = 0.0
_reloading = threading.Lock()


def current() -> Catalog:
    require_tables()
    if catalog := _fresh():
        return catalog
    # Before the lock, as the threads that wait for it may hold every connection of a pool.
    connections[router.db_for_write(ToolSetting)].ensure_connection()
    with _reloading:  # Or every busy thread would make the same query.
        return _fresh() or load()


def _fresh() -> Catalog | None:
    catalog, read_at = _snapshots.get(tenants.home(), (None, _NEVER))
    return catalog if read_at > max(_changed_at, time.monotonic() - MAX_AGE) else None


def load() -> Catalog:
    """Read the overrides. An error propagates: falling back could re-enable a disabled tool."""
    require_tables()
    read_at = time.monotonic()
    using = router.db_for_write(ToolSetting)  # A replica may not have a change yet.
    overrides = {(row["registry"], row["name"]): row for row in _overridden().using(using)}
    # Tenants with the same overrides share one, and so its definitions and its search index.
    known = (each for each, _ in list(_snapshots.values()) if each.overrides == overrides)
    catalog = next(known, None) or Catalog(overrides)
    _snapshots[tenants.home()] = (
        catalog,
        _NEVER if connections[using].in_atomic_block else read_at,
    )
    return catalog


@cache
def _overridden() -> Any:
    """It takes longer to build than to run."""
    rows = ToolSetting.objects.exclude(IS_INHERITED).order_by()
    return rows.values("registry", "name", *INHERITED)


def invalidate() -> None:
    global _changed_at
    _changed_at = time.monotonic()


@receiver(setting_changed)
def _forget(*, setting: str, **kwargs: Any) -> None:
    if setting == "MCP_TOOLS":
        _snapshots.clear()

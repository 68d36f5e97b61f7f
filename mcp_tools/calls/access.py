"""Who may use what. Listing and calling ask the same questions, so hidden means forbidden."""

import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import Error as DatabaseError
from django.db import connections
from django.http import Http404
from django.utils.functional import cached_property
from pydantic_core import to_json
from rest_framework.exceptions import APIException

from mcp_tools import tenants
from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Catalog, Entry
from mcp_tools.declarations import ui
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.resources import Prompt, Resource
from mcp_tools.declarations.skills import Skill, SkillFile, locate
from mcp_tools.declarations.tools import Declaration, Tool
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MCPError, quoted
from mcp_tools.site.middleware import needs_site_pass

logger = logging.getLogger("mcp_tools")


class Refused(InvalidParams):
    """The same words whatever the reason, so that a hidden tool passes for a missing one."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Unknown tool: {quoted(name)}. List the tools to see those you can use.")
        self.reason = reason


@dataclass(frozen=True, eq=False, kw_only=True)
class BuiltIn(Tool):
    """A tool of the package's own, with the rules for when it is offered."""

    exists_on: Callable[[Registry], bool] = lambda registry: True
    # It starts switched off on a server of hand-written tools, whose list is its author's.
    needs_site_tools: bool = False
    is_listed_for: Callable[["Gate"], bool] = lambda gate: True  # Whether it is of use to them.
    note_for: Callable[["Gate"], str] = lambda gate: ""  # Added to its description.
    # It asks the gate about each tool that it touches, so a token need not name it.
    delegates: bool = True
    ui_arguments: tuple[str, ...] = ()  # Those that only a client which shows views is told of.
    # It only leads to another call, its destination(), which has the limits and the audit row.
    is_relay: bool = False
    is_unlisted: bool = False  # A relay leads to it, so no client is told of it.
    # Gives one call its own entry, from its arguments, which nothing has checked yet.
    for_call: Callable[[Entry, Catalog, Registry, JSON], Entry] | None = None
    admit: Callable[[Any], None] | None = None  # Given the ToolRun, as the last step of admit().


class Gate:
    """One caller's access, for the length of one request."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        token = caller.token
        self._read_only = bool(token and token.read_only)
        self._only = frozenset(token.tools if token else ())
        self._is_limited = self._read_only or bool(self._only)
        self._verdicts: dict[Declaration, bool] = {}
        self._let_in: set[Declaration] = set()
        self._in_site: dict[Declaration, bool] = {}  # Those of the rules with no pass of their own.
        self._site_refusal = ""

    def again(self) -> "Gate":
        """One that asks afresh, after a write. A view's own rules are left for it to apply."""
        gate = Gate(self.caller)
        gate._let_in = {each for each, verdict in self._verdicts.items() if verdict}
        return gate

    def refusal(self, entry: Entry) -> str:
        """Why the caller may not use this tool, for the audit log, or "" if they may."""
        if reason := self.switch_refusal(entry):
            return reason
        if self._permits(entry.tool):
            return ""
        return self._site_refusal or "The user lacks permission."

    def switch_refusal(self, entry: Entry) -> str:
        """As refusal(), but without running any of the site's code."""
        if not entry.enabled:
            return "The tool is disabled."
        if self._is_limited and not entry.tool.is_relay:
            label = None if entry.tool.delegates else entry.label
            return self.token_refusal(label, entry.read_only)
        return ""

    def token_refusal(self, label: str | None, read_only: bool) -> str:
        if self._read_only and not read_only:
            return "The token is read-only."
        if self._only and label and label not in self._only:
            return "The token is limited to other tools."
        return ""

    def tools(self) -> list[Entry]:
        """Those to list, in order."""
        registry, catalog = self.caller.registry, self.caller.catalog
        entries = list(filter(self.is_of_use, catalog.entries(registry)))
        useful = list(filter(self.is_of_use, catalog.built_ins(registry)))
        if registry.listing == "search":
            # A client shows a view, or passes on its calls, only for tools that it saw listed.
            entries = [e for e in useful + entries if _is_listed_beside_search(e) or self._shows(e)]
        elif useful:
            entries = sorted(entries + useful, key=lambda entry: entry.tool.name)
        return [entry for entry in entries if not self.refusal(entry)]

    def is_of_use(self, entry: Entry) -> bool:
        if entry.tool.is_only_for_views and not self.caller.has_ui:
            return False
        tool = entry.tool
        return not isinstance(tool, BuiltIn) or (not tool.is_unlisted and tool.is_listed_for(self))

    def encoded(self, entry: Entry, language: str | None) -> bytes | None:
        """A tool's definition as this caller is sent it."""
        revision, note, has_ui = self.caller.revision, self.note_on(entry), self._shows(entry)
        if (note or has_ui) and (definition := entry.definition(revision, has_ui=has_ui)):
            if note:
                definition["description"] += f"\n\n{note}"
            return to_json(definition, fallback=str)
        return entry.encoded(revision, language)

    def _shows(self, entry: Entry) -> bool:
        return bool(entry.tool.ui or entry.tool.is_only_for_views) and self.caller.has_ui

    def note_on(self, entry: Entry) -> str:
        """What a tool's description says to this caller alone, as it names other tools."""
        if isinstance(entry.tool, BuiltIn):
            return entry.tool.note_for(self)
        handler: Any = entry.tool.handler
        twins = self._twins.get((handler.model, handler.verb)) if hasattr(handler, "verb") else ()
        for twin in twins or ():
            if not self.refusal(twin) and twin.is_offered_on(self.caller.revision):
                return f"Prefer {twin.tool.name}. Use this for rows or fields that it lacks."
        return ""

    @cached_property
    def _twins(self) -> dict[Any, list[Entry]]:
        """An API's tools, by the model and the verb of the admin's tool that does the same."""
        caller, twins = self.caller, defaultdict(list)
        for tool in caller.registry.tools.values():
            if key := getattr(tool.handler, "stands_for", None):
                twins[key].append(caller.catalog.entry(caller.registry, tool))
        return twins

    def allows(self, declaration: Prompt | Resource | Skill) -> bool:
        if isinstance(declaration, SkillFile):
            declaration = declaration.skill
        if isinstance(declaration, Skill):
            return not self.refusal(self.caller.catalog.entry(self.caller.registry, declaration))
        # A token that is limited to chosen tools reaches nothing else.
        return not self._only and self._permits(declaration)

    def prompt(self, name: str) -> Prompt:
        prompt = self.caller.registry.prompts.get(name)
        if prompt is None or not self.allows(prompt):
            raise InvalidParams(f"Unknown prompt: {quoted(name)}.")
        return prompt

    def resource(self, uri: str) -> tuple[Resource, JSON]:
        """The resource at a URI, and the values of its variables."""
        registry = self.caller.registry
        if (name := ui.tool_named_by(uri)) is not None:
            entry = self.caller.catalog.find(registry, name)
            if entry and entry.tool.ui and not self.refusal(entry):
                return ui.resource_of(entry.tool), {}
        elif place := locate(registry, uri):
            skill, path = place
            if path in skill.files and self.allows(skill):
                return skill.files[path], {}
        # The best match decides. Trying the next would let a broad template bypass a permission.
        elif (found := registry.find_resource(uri)) and self.allows(found[0]):
            return found
        raise self.no_resource(uri)

    def can_read(self, uri: str) -> bool:
        try:
            self.resource(uri)
        except MCPError:
            return False
        return True

    def no_resource(self, uri: str) -> MCPError:
        code = self.caller.revision.resource_not_found
        return MCPError(f"Resource not found: {quoted(uri)}.", code=code, data={"uri": uri})

    def _permits(self, declaration: Declaration) -> bool:
        if not declaration.access:
            return True
        if declaration not in self._verdicts:
            # One pass never runs inside another, whose state its middleware might clear.
            self._verdicts[declaration] = self._plain_rules_allow(declaration) and (
                declaration in self._let_in
                or _ask(declaration, self._context, with_own_request=True)
            )
        return self._verdicts[declaration]

    def _plain_rules_allow(self, declaration: Declaration) -> bool:
        if not declaration.access.has_plain_rules:
            return True
        caller = self.caller
        if caller.site_request is not None or not (caller.is_restored or needs_site_pass()):
            return _ask(declaration, self._context, with_own_request=False)
        if declaration not in self._in_site:
            # A call asks about one. A second question means a listing, so one pass asks about all.
            self._ask_in_site(self._all_like(declaration) if self._in_site else [declaration])
        return self._in_site[declaration]

    def _ask_in_site(self, declarations: list[Declaration]) -> None:
        def ask() -> dict[Declaration, bool]:
            context = self.caller.context()
            return {each: _ask(each, context, with_own_request=False) for each in declarations}

        try:
            self._in_site |= self.caller.in_site(ask, always=True)
        except (PermissionDenied, Http404) as error:
            self._site_refusal = str(error)
            self._in_site |= dict.fromkeys(declarations, False)

    def _all_like(self, declaration: Declaration) -> list[Declaration]:
        registry = self.caller.registry
        others: list[Declaration] = [*registry.prompts.values(), *registry.resources.values()]
        if isinstance(declaration, Tool):
            entries = self.caller.catalog.entries(registry)
            others = [entry.tool for entry in entries if not self.switch_refusal(entry)]
        return [each for each in dict.fromkeys([declaration, *others]) if each not in self._in_site]

    @cached_property
    def _context(self) -> Context:
        return self.caller.context()


def _is_listed_beside_search(entry: Entry) -> bool:
    # A client sends the headers that mirror a tool's arguments only if it has seen the tool listed.
    return entry.pinned or (not entry.tool.handler.is_lazy and bool(entry.tool.mirrors))


def _ask(declaration: Declaration, context: Context, *, with_own_request: bool) -> bool:
    try:
        return declaration.access.some_allow(context, with_own_request=with_own_request)
    except (PermissionDenied, Http404, APIException):
        return False
    except DatabaseError:
        raise
    except Exception:
        logger.exception("The permission of %r crashed, so it denies.", declaration.name)
        return False


def recheck(caller: Caller, entry: Entry, effect: str) -> None:
    """Raises PermissionDenied if the caller has lost the use of a tool while it ran."""
    if reason := _refusal_now(caller, entry):
        # It may be the tool's own doing, as when it closes its caller's account. Then that is not
        # yet to be seen from another connection.
        with ThreadPoolExecutor(1) as thread:
            if thread.submit(tenants.bound(_is_refused_outside), caller, entry).result():
                raise PermissionDenied(f"Access ended while the call ran. {reason} {effect}")


def _refusal_now(caller: Caller, entry: Entry) -> str:
    if (now := caller.rechecked()) is None:
        return "The token or its user is no longer valid."
    gate = Gate(now)
    for each in (entry, *entry.parts):
        each = now.catalog.find(now.registry, each.tool.name) or each
        if reason := gate.refusal(each):
            return reason
        if not now.has_scope(write=not each.read_only):
            return "The token lacks the scope."
    return ""


def _is_refused_outside(caller: Caller, entry: Entry) -> bool:
    try:
        return bool(_refusal_now(caller, entry))
    except DatabaseError:
        return True
    finally:
        connections.close_all()

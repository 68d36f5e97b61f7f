"""Who may use what. Listing and calling ask the same questions, so hidden means forbidden."""

import logging
from concurrent.futures import ThreadPoolExecutor

from django.core.exceptions import PermissionDenied
from django.db import Error as DatabaseError
from django.db import connections
from rest_framework.exceptions import APIException

from mcp_tools.calls.callers import Caller
from mcp_tools.calls.catalog import Entry
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.prompts import Prompt
from mcp_tools.declarations.resources import Resource
from mcp_tools.declarations.tools import Declaration
from mcp_tools.protocol import JSON
from mcp_tools.protocol.errors import InvalidParams, MCPError, quoted

logger = logging.getLogger("mcp_tools")


class Refused(InvalidParams):
    """The same words whatever the reason, so that a hidden tool passes for a missing one."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"Unknown tool: {quoted(name)}. List the tools to see those you can use.")
        self.reason = reason


class Gate:
    """One caller's access, for the length of one request."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        token = caller.token
        self._read_only = bool(token and token.read_only)
        self._only = frozenset(token.tools if token else ())
        self._is_limited = self._read_only or bool(self._only)
        self._context: Context | None = None

    def refusal(self, entry: Entry) -> str:
        """Why the caller may not use this tool, for the audit log, or "" if they may."""
        if not entry.enabled:
            return "The tool is disabled."
        if self._is_limited and (reason := self.token_refusal(entry.label, entry.read_only)):
            return reason
        if entry.tool.permission is not None and not self._permits(entry.tool):
            return "The user lacks permission."
        return ""

    def token_refusal(self, label: str, read_only: bool) -> str:
        if self._read_only and not read_only:
            return "The token is read-only."
        if self._only and label not in self._only:
            return "The token is limited to other tools."
        return ""

    def tools(self) -> list[Entry]:
        entries = self.caller.catalog.entries(self.caller.registry)
        return [entry for entry in entries if not self.refusal(entry)]

    def allows(self, declaration: Prompt | Resource) -> bool:
        # A token that is limited to chosen tools reaches nothing else.
        return not self._only and self._permits(declaration)

    def prompt(self, name: str) -> Prompt:
        prompt = self.caller.registry.prompts.get(name)
        if prompt is None or not self.allows(prompt):
            raise InvalidParams(f"Unknown prompt: {quoted(name)}.")
        return prompt

    def resource(self, uri: str) -> tuple[Resource, JSON]:
        """The resource at a URI, and the values of its variables."""
        # The best match decides. Trying the next would let a broad template bypass a permission.
        found = self.caller.registry.find_resource(uri)
        if found is None or not self.allows(found[0]):
            raise self.no_resource(uri)
        return found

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
        self._context = self._context or self.caller.context()
        try:
            return declaration.access.allows(self._context)
        except (PermissionDenied, APIException):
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
            if thread.submit(_is_refused_outside, caller, entry).result():
                raise PermissionDenied(f"Access ended while the call ran. {reason} {effect}")


def _refusal_now(caller: Caller, entry: Entry) -> str:
    if (now := caller.rechecked()) is None:
        return "The token or its user is no longer valid."
    entry = now.catalog.entry(now.registry, entry.tool)
    has_scope = now.has_scope(write=not entry.read_only)
    return Gate(now).refusal(entry) or ("" if has_scope else "The token lacks the scope.")


def _is_refused_outside(caller: Caller, entry: Entry) -> bool:
    try:
        return bool(_refusal_now(caller, entry))
    except DatabaseError:
        return True
    finally:
        connections.close_all()

"""Which of an API's operations are tools, what they are called, and who is shown them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property

from django.core import checks
from django.utils.module_loading import import_string
from ninja import NinjaAPI
from ninja.security.session import SessionAuth, SessionAuthIsStaff, SessionAuthSuperUser

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Contract, blame
from mcp_tools.declarations.permissions import Permission
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Tool, ToolOptions
from mcp_tools.exceptions import DeclarationError
from mcp_tools.ninja.dispatch import OperationContract
from mcp_tools.ninja.operations import Operation, routed_operations
from mcp_tools.openapi.responses import Auth, credential
from mcp_tools.openapi.routes import HINTS, shortest_names, words_of
from mcp_tools.secrets.policy import is_secret_model
from mcp_tools.sources.bulk import Bulk
from mcp_tools.sources.selection import ROWS, selectable

Headers = Callable[[Context], Mapping[str, str] | None]

# These read only the request's user.
_BY_USER = (SessionAuth, SessionAuthIsStaff, SessionAuthSuperUser)
_NAME_TAKEN = "Another tool has its name. Give it an operation_id."


def register_ninja(
    api: NinjaAPI | str,
    *,
    headers: Headers | None = None,
    writes: bool = False,
    exclude: Iterable[str] = (),
    options: Mapping[str, ToolOptions] | None = None,
    registry: Registry = default_registry,
) -> None:
    """Declare a tool for each operation in the public schema of a NinjaAPI, or of its dotted path.

    `headers` gives the caller's own credential for the API, or None if they have none. Session
    authentication needs none. Tools that may write start switched off, unless `writes` is true.
    `exclude` and the keys of `options` are patterns over the tools' names, such as "delete_*".
    """
    location = f"register_ninja({api if isinstance(api, str) else getattr(api, 'title', api)!r})"
    with blame(location):
        if not isinstance(api, NinjaAPI | str):
            raise ValueError("it takes a NinjaAPI, or the dotted path of one.")
        if headers is not None and not callable(headers):
            raise ValueError("headers takes a function of the context, which gives the caller's.")
    bulk = Bulk(writes, exclude, options, ToolOptions.__annotations__)
    registry.add_source(_API(api, location, headers, bulk, registry).tools)


class _API:
    def __init__(
        self, api: NinjaAPI | str, location: str, headers: Auth, bulk: Bulk, registry: Registry
    ) -> None:
        self._api, self._location, self._headers = api, location, headers
        self._bulk, self._registry = bulk, registry

    def tools(self) -> Iterator[Tool]:
        if not (operations := self._operations()):
            hint = "None of its operations is routed. Add its urls to the URLconf."
            self._registry.left_out[self._location] = hint
        choices = {each: _names_for(each, self._registry.tools) for each in operations}
        names, left_out = shortest_names(choices, self._registry.tools), defaultdict(list)
        for operation in operations:
            name = names.get(operation)
            is_excluded = self._bulk.excludes(name or "", *_aliases_of(operation, name))
            if is_excluded or any(map(is_secret_model, operation.shown_models)):
                continue
            if name is None:
                left_out[_NAME_TAKEN].append(operation.location)
            elif reason := operation.fault or self._lacks_headers(operation):
                left_out[reason].append(name)
            else:
                yield self._tool(name, operation)
        # One warning for each reason, as a whole API often has the same one.
        for reason, some in left_out.items():
            self._registry.left_out[f"{self._location}: {', '.join(some)}"] = reason

    def _operations(self) -> list[Operation]:
        routed = routed_operations()  # First, as a URLconf may add routers to the API.
        with blame(self._location):
            api = import_string(self._api) if isinstance(self._api, str) else self._api
            if not isinstance(api, NinjaAPI):
                raise ValueError(f"that is a {type(api).__name__}, and not a NinjaAPI.")
        return [each for each in routed if each.api is api]

    def _lacks_headers(self, operation: Operation) -> str | None:
        if self._headers or not operation.needs_headers:
            return None
        fix = "Give register_ninja() headers=..., a function of the context that returns"
        if required := operation.required_headers:
            return f"It needs the header or cookie {required[0]!r}. {fix} it."
        return f"It does not take a session. {fix} the caller's own credential for this API."

    def _tool(self, name: str, operation: Operation) -> Tool:
        own_names = operation.function_name, words_of(operation.route.template)
        with blame(self._location):
            options = self._bulk.options_for(
                name, HINTS[operation.method], *own_names, aliases=_aliases_of(operation, name)
            )
            rules = Permission(options.get("permission")).rules
            options["permission"] = [*rules, _MayUse(operation, self._headers)]
            return Tool(handler=OperationHandler(operation, self._headers), **options)


def _aliases_of(operation: Operation, name: str | None) -> list[str]:
    """A clash renames a tool, which must not free it from an exclusion or a safeguard."""
    own = words_of(operation.function_name)
    return [] if name == own else [own, f"{own}_"]  # So "delete_*" covers a function delete().


def _names_for(operation: Operation, taken: Container[str]) -> list[str]:
    name, method, route = words_of(operation.function_name), operation.method, operation.route
    with_url = f"{name}_{words_of(route.template)}"
    variables = "_".join(["_by", *route.variables]) if route.variables else ""
    return [
        name,
        words_of(operation.operation_id) or name,
        name if name in taken else f"{name}_{method}",  # It would not tell two APIs apart.
        with_url,
        f"{with_url}{variables}_{method}",
    ]


class _MayUse:
    """It hides a tool only where the callbacks would refuse, whatever the arguments are."""

    description = "the operation's auth"

    def __init__(self, operation: Operation, headers: Auth) -> None:
        self._operation, self._headers = operation, headers

    def __call__(self, context: Context) -> bool:
        operation, sessions = self._operation, self._operation.session_callbacks
        if not (operation.callbacks or operation.needs_headers):
            return True
        takes_others = operation.needs_headers or len(sessions) < len(operation.callbacks)
        if takes_others and credential(self._headers, context) is not None:
            return True
        return not operation.needs_headers and any(
            type(each) not in _BY_USER or each.authenticate(context.request, None)
            for each in sessions
        )


class OperationHandler:
    """Describes its operation on first use."""

    is_async, is_lazy, is_from_site, has_own_request = False, True, True, True

    def __init__(self, operation: Operation, headers: Auth) -> None:
        self.operation, self.api, self._headers = operation, operation.api, headers
        self.location, self.takes_files = operation.location, operation.takes_files

    @property
    def summary(self) -> str:
        return self.operation.description.partition("\n\n")[0]

    @cached_property
    def contract(self) -> Contract:
        method = self.operation.method
        with blame(self.location):
            contract: Contract = OperationContract(self.operation, self._headers)
        if method == "delete":
            return contract
        return selectable(contract, is_write=method != "get", rows=self.operation.rows_key or ROWS)

    def is_plainly_sound(self) -> bool:
        """No one asked for this tool by name, so a fault in it is a warning and never an error."""
        return True

    def check(self) -> Iterator[checks.CheckMessage]:
        if self.operation.looks_sound:  # Checks run before most commands, so they must be quick.
            return
        try:
            _ = self.contract
        except DeclarationError as error:
            reason = str(error).removeprefix(f"{self.location}: ")
            message, hint = "It was left out of the MCP tools.", reason[:1].upper() + reason[1:]
            yield checks.Warning(message, hint, self.location, "mcp_tools.W015")

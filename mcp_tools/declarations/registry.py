"""A server's declarations, and importing each app's tools.py to find them."""

import pkgutil
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, Literal, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from django.apps import AppConfig, apps
from django.dispatch import Signal
from django.utils.module_loading import module_has_submodule

from mcp_tools.conf import get_settings
from mcp_tools.declarations.functions import Function
from mcp_tools.declarations.resources import Completer, Prompt, Resource
from mcp_tools.declarations.tools import Declaration, Options, Text, Tool, ToolOptions
from mcp_tools.exceptions import DeclarationError
from mcp_tools.protocol import JSON

_deferred: list[Callable[[], None]] | None = None


def in_progress() -> bool:
    return _deferred is not None


def when_loaded(step: Callable[[], None]) -> None:
    """Run a step now or, during discovery, once the names its annotations use are all defined."""
    if _deferred is None:
        step()
    else:
        _deferred.append(step)


def searched_apps() -> list[AppConfig]:
    excluded = set(get_settings().EXCLUDE_APPS)
    return [app for app in apps.get_app_configs() if not excluded & {app.name, app.label}]


def discover() -> None:
    global _deferred
    steps: list[Callable[[], None]] = []
    _deferred = steps
    try:
        for app in searched_apps():
            if module_has_submodule(app.module, "tools"):
                _import_tools(app)
    finally:
        _deferred = None
    for step in steps:
        step()


def _import_tools(app: AppConfig) -> None:
    try:
        _import_tree(f"{app.name}.tools")
    except Exception as error:
        raise ImportError(
            f"Importing the tools of the app {app.name!r} failed with {type(error).__name__}: "
            f"{error}\nIf {app.name}.tools has nothing to do with MCP, add {app.name!r} to "
            "MCP_TOOLS['EXCLUDE_APPS']."
        ) from error


def _import_tree(name: str) -> None:
    for module in pkgutil.iter_modules(getattr(import_module(name), "__path__", ())):
        if not module.name.startswith(("_", "test_")) and module.name not in ("tests", "conftest"):
            _import_tree(f"{name}.{module.name}")


F = TypeVar("F", bound=Callable[..., Any])
D = TypeVar("D", bound=Declaration)

DEFAULT_KEY = "default"
MAX_KEY_LENGTH = 64

# Clients should be told something. Arguments: method, params. The bus carries it to them.
changed = Signal()

# The registries that tools.py files create, whether or not anyone remembered to route them.
discovered: list["Registry"] = []
by_key: WeakValueDictionary[str, "Registry"] = WeakValueDictionary()  # Wherever they were made.

built_in_sources: list[Callable[["Registry"], Iterable[Tool]]] = []


class FunctionToolOptions(ToolOptions, total=False):
    input_schema: JSON


class PromptOptions(Options, total=False):
    complete: Mapping[str, Completer]


class ResourceOptions(PromptOptions, total=False):
    mime_type: str


class Registry:
    """One MCP server: its identity, tools, resources and prompts.

    Each declaring method works bare, called or given the handler, and returns the handler as is.
    """

    def __init__(
        self,
        name: str,
        version: str = "1.0",
        *,
        instructions: Text = "",
        listing: Literal["all", "search"] | None = None,
    ) -> None:
        if not 0 < len(name) <= MAX_KEY_LENGTH or (name == DEFAULT_KEY and type(self) is Registry):
            raise DeclarationError(
                f"A Registry needs a name of 1 to {MAX_KEY_LENGTH} characters, and "
                f"{DEFAULT_KEY!r} is taken."
            )
        if listing not in (None, "all", "search"):
            raise DeclarationError(f"listing must be 'all' or 'search', and not {listing!r}.")
        # Staff's settings, sessions and the audit log are stored under this key.
        self.key = name
        self._version, self._instructions, self._listing = version, instructions, listing
        self._tools: dict[str, Tool] = {}
        self._sources: list[Callable[[], Iterable[Tool]]] = []
        self._loading, self._is_loading = threading.RLock(), False
        self.left_out: dict[str, str] = {}  # What a source could make no tools of, and why.
        self.resources: dict[str, Resource] = {}
        self.prompts: dict[str, Prompt] = {}
        by_key[name] = self
        if in_progress():
            discovered.append(self)

    def __repr__(self) -> str:
        return f"<Registry {self.key!r}>"

    @property
    def name(self) -> str:
        return self.key

    @property
    def version(self) -> str:
        return self._version

    @property
    def instructions(self) -> str:
        return str(self._instructions or "")

    @property
    def listing(self) -> Literal["all", "search"]:
        return self._listing or get_settings().LISTING

    @property
    def tools(self) -> dict[str, Tool]:
        if self._sources:
            self._load_sources()
        return self._tools

    @tools.setter
    def tools(self, tools: dict[str, Tool]) -> None:
        self._tools = tools

    @property
    def built_ins(self) -> dict[str, Tool]:
        """The tools that the package adds to the project's own."""
        return {tool.name: tool for source in built_in_sources for tool in source(self)}

    def built_in_name(self, name: str) -> str:
        """A project's own tool keeps its name, and ours takes a prefix."""
        while name in self.tools:
            name = f"mcp_{name}"
        return name

    def find_tool(self, name: str) -> Tool | None:
        return self.tools.get(name) or self.built_ins.get(name)

    @overload
    def tool(self, handler: F, /, **options: Unpack[FunctionToolOptions]) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[FunctionToolOptions]) -> Callable[[F], F]: ...
    def tool(self, handler: Any = None, /, **options: Any) -> Any:
        """Declare a function that the model may call."""
        if handler is None:
            return lambda handler: self.tool(handler, **options)
        function = Function(handler, options.pop("input_schema", None))
        self.add_tool(_build(Tool, function, options))
        return handler

    @overload
    def resource(self, uri: str, handler: F, /, **options: Unpack[ResourceOptions]) -> F: ...
    @overload
    def resource(self, uri: str, /, **options: Unpack[ResourceOptions]) -> Callable[[F], F]: ...
    @overload
    def resource(self, handler: F, /, **options: Unpack[ResourceOptions]) -> F: ...
    def resource(self, uri: Any, handler: Any = None, /, **options: Any) -> Any:
        """Declare data at a URI or URI template. Used bare, the URI is resource://<name>."""
        if callable(uri):
            name = options.get("name") or Function(uri).name
            return self.resource(f"resource://{name}", uri, **options)
        if handler is None:
            return lambda handler: self.resource(uri, handler, **options)
        resource = _build(Resource, Function(handler), {**options, "uri": uri})
        self._add(self.resources, uri, resource)
        return handler

    @overload
    def prompt(self, handler: F, /, **options: Unpack[PromptOptions]) -> F: ...
    @overload
    def prompt(self, /, **options: Unpack[PromptOptions]) -> Callable[[F], F]: ...
    def prompt(self, handler: Any = None, /, **options: Any) -> Any:
        """Declare messages that a user can start a conversation from."""
        if handler is None:
            return lambda handler: self.prompt(handler, **options)
        prompt = _build(Prompt, Function(handler), options)
        self._add(self.prompts, prompt.name, prompt)
        return handler

    def find_resource(self, uri: str) -> tuple[Resource, JSON] | None:
        """The resource whose URI has the most fixed text of those that match, and its values."""
        matches = [
            (resource, values)
            for resource in self.resources.values()
            if (values := resource.template.match(uri)) is not None
        ]
        return max(matches, key=lambda match: match[0].template.specificity, default=None)

    def resource_updated(self, uri: str) -> None:
        """Tell the resource's subscribers, after the current transaction commits."""
        changed.send(self, method="notifications/resources/updated", params={"uri": str(uri)})

    def list_changed(self, kind: Literal["tools", "resources", "prompts"]) -> None:
        """Tell clients to fetch a list again, after the current transaction commits."""
        if kind not in ("tools", "resources", "prompts"):
            raise ValueError("list_changed() takes 'tools', 'resources' or 'prompts'.")
        changed.send(self, method=f"notifications/{kind}/list_changed", params={})

    def add_tool(self, tool: Tool) -> None:
        """Declare a tool with any kind of Handler."""
        self._add(self._tools, tool.name, tool)

    def add_source(self, source: Callable[[], Iterable[Tool]]) -> None:
        """Declare the tools that `source` gives, which is called when tools are first needed.

        That is for what cannot be read while tools.py is imported, such as the URLconf.
        """
        self._sources.append(source)

    def _load_sources(self) -> None:
        with self._loading:
            if self._is_loading:  # A source is looking at the tools so far.
                return
            self._is_loading = True
            try:
                while self._sources:
                    # All or none: a source that fails does so again, rather than lose its tools.
                    tools = dict(self._tools)
                    for tool in self._sources[0]():
                        self._add(tools, tool.name, tool)
                    self._tools = tools
                    del self._sources[0]
            finally:
                self._is_loading = False

    def _add(self, declared: dict[str, D], key: str, declaration: D) -> None:
        if key in declared:
            raise DeclarationError(
                f"{key!r} is declared twice: by {declared[key].handler.location} and by "
                f"{declaration.handler.location}. Rename one of them."
            )
        if not declaration.handler.is_lazy:
            when_loaded(declaration.prepare)
        declared[key] = declaration


class _DefaultRegistry(Registry):
    """Takes its identity from settings, so renaming the server keeps what is stored."""

    @property
    def name(self) -> str:
        return get_settings().NAME

    @property
    def version(self) -> str:
        return get_settings().VERSION

    @property
    def instructions(self) -> str:
        return get_settings().INSTRUCTIONS


def _build(kind: type[D], function: Function, options: dict[str, Any]) -> D:
    valid = kind.__dataclass_fields__.keys() - {"handler"}
    if unknown := options.keys() - valid:
        raise DeclarationError(
            f"{function.location}: there is no option {min(unknown)!r}. "
            f"Choose from: {', '.join(sorted(valid))}."
        )
    given = {key: value for key, value in options.items() if value is not None or key == "timeout"}
    return kind(handler=function, **{"name": function.name, **given})


registry: Registry = _DefaultRegistry(DEFAULT_KEY)

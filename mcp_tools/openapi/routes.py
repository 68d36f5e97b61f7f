"""Where the URLconf serves an API's views, and the names and hints that their tools get."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote

from django.urls import LocalePrefixPattern, Resolver404, URLPattern, URLResolver, resolve
from django.urls.resolvers import RegexPattern
from django.utils.regex_helper import normalize

from mcp_tools.declarations.tools import Hint
from mcp_tools.exceptions import ToolError

T = TypeVar("T")
R = TypeVar("R", bound="Route")

# The methods that get a tool.
HINTS = {
    "get": Hint.READ_ONLY,
    "post": ~Hint.READ_ONLY,
    "put": ~Hint.READ_ONLY | Hint.DESTRUCTIVE | Hint.IDEMPOTENT,
    "patch": ~Hint.READ_ONLY | Hint.DESTRUCTIVE,
    "delete": ~Hint.READ_ONLY | Hint.DESTRUCTIVE | Hint.IDEMPOTENT,
}

_SCHEMA_PACKAGES = ("rest_framework.schemas.", "drf_spectacular.", "drf_yasg.")

# A group of a regular expression, which may hold one level of others, or a path's variable.
_VARIABLE = re.compile(r"\(\?P<(\w+)>(?:\\.|\[[^\]]*\]|\([^()]*\)|[^()])*\)|<(?:\w+:)?(\w+)>")


@dataclass(frozen=True, eq=False)
class Route:
    # Each variable's name, and the function that converts its text.
    variables: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()
    patterns: tuple[Any, ...] = ()  # From the root URLconf down.
    name: str | None = None
    view: Any = None  # With its decorators. None for one that is not routed.

    @property
    def fault(self) -> str | None:
        """Why no path can be made for it, if so."""
        for regex in (each.regex for each in self.patterns):
            if regex.groups and not regex.groupindex:
                return "Its URL has groups without names. Name them."
            if "|" in regex.pattern and normalize(regex.pattern) == [("", [])]:
                return "Django cannot reverse its URL. Put each | inside a named group."
        return None

    @cached_property
    def optional(self) -> set[str]:
        """The variables that its URL can do without."""
        return {
            name
            for each in self.patterns
            for _, needed in normalize(each.regex.pattern)
            for name in each.regex.groupindex.keys() - needed
        }

    @cached_property
    def template(self) -> str:
        """Such as "api/rooms/<pk>/", however it was written, and without a language prefix."""
        parts = [str(each) for each in self.patterns if not isinstance(each, LocalePrefixPattern)]
        text = "".join(re.sub(r"^\^|(\$|\\Z)$", "", part) for part in parts)
        text = _VARIABLE.sub(lambda match: f"<{match[1] or match[2]}>", text)
        return text.replace("\\", "").replace("/?", "/")

    def path(self, values: dict[str, Any]) -> str:
        """Unquoted, and without the script prefix. Raises NoReverseMatch."""
        return "/" + unquote(self._resolver.reverse(self.view, **values))

    def check(self, path: str, values: dict[str, Any], is_served_by: Callable[[Any], bool]) -> None:
        """An id such as "export" would otherwise run another view, under this tool's name."""
        with suppress(Resolver404):
            match = resolve(path)
            sent = {name: value for name, value in values.items() if isinstance(value, str)}
            if is_served_by(match.func) and sent.items() <= match.kwargs.items():
                return
        raise self.not_routed(values)

    def not_routed(self, values: dict[str, Any]) -> ToolError:
        given = ", ".join(f"{name}={value!r}" for name, value in values.items())
        problem = f"The site does not route /{self.template} to this tool's view"
        return ToolError(f"{problem} for {given}." if given else f"{problem}.")

    @cached_property
    def _resolver(self) -> URLResolver:
        """Of this route alone: it may have no name, or one that another route has too."""
        *outer, last = self.patterns
        entry: Any = URLPattern(last, self.view)
        for pattern in reversed(outer):
            entry = URLResolver(pattern, [entry])
        return URLResolver(RegexPattern("^/"), [entry])


def walk(entries: Iterable[Any], outer: R, is_wanted: Callable[[Any], Any]) -> Iterator[R]:
    """The routes to the views that are wanted, in the URLconf's order."""
    for entry in entries:
        is_include = isinstance(entry, URLResolver)
        if not (is_include or is_wanted(entry.callback)):
            continue
        converters = entry.pattern.converters
        variables = outer.variables | {
            name: converters[name].to_python if name in converters else str
            for name in entry.pattern.regex.groupindex
        }
        route = replace(outer, variables=variables, patterns=(*outer.patterns, entry.pattern))
        if is_include:
            namespaces = (*outer.namespaces, *filter(None, [entry.namespace]))
            defaults = outer.defaults | entry.default_kwargs
            inner = replace(route, defaults=defaults, namespaces=namespaces)
            yield from walk(entry.url_patterns, inner, is_wanted)
        else:
            defaults = outer.defaults | entry.default_args
            yield replace(route, defaults=defaults, name=entry.name, view=entry.callback)


def is_drf(view: Any) -> bool:
    from rest_framework.views import APIView  # A site with only django-ninja never needs it.

    kind = getattr(view, "cls", None)
    return isinstance(kind, type) and issubclass(kind, APIView)


def is_about_the_api(route: Route) -> bool:
    """Whether a DRF view is an index of links, or serves the API's schema."""
    from rest_framework.routers import APIRootView

    kind = route.view.cls
    if any(base.__module__.startswith(_SCHEMA_PACKAGES) for base in kind.__mro__):
        return True
    is_root = words_of(route.name or "") in ("root", "api_root") and not route.variables
    return issubclass(kind, APIRootView) or (is_root and not hasattr(kind, "post"))


def words_of(text: str) -> str:
    """A URL's fixed parts, or its name, as part of a tool's name."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", re.sub(r"<\w+>", " ", text)))


def shortest_names(choices: Mapping[T, Sequence[str]], taken: Collection[str]) -> dict[T, str]:
    """For each, the first of its choices that tells it apart. It has no name if none does."""
    names: dict[T, str] = {}
    used = set(taken)
    for rank in zip(*choices.values(), strict=True):  # Every one's first choice, and so on.
        wanted = {a: name for a, name in zip(choices, rank, strict=True) if a not in names}
        counts = Counter(wanted.values())
        names |= {a: name for a, name in wanted.items() if counts[name] == 1 and name not in used}
        used.update(names.values())
    for each, (*_, longest) in choices.items():  # Of two at one URL, Django serves the first.
        if each not in names and longest not in used:
            names[each] = longest
            used.add(longest)
    return names

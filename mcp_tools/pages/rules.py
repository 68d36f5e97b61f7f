"""Which pages may be opened. It is asked of every request, redirect and form's action."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from django.urls import ResolverMatch, URLResolver, get_resolver

from mcp_tools.declarations.registry import Registry
from mcp_tools.secrets.policy import names_a_credential, words_of
from mcp_tools.sources.bulk import Bulk

_SIGNS_IN = "It is about signing in, or about a credential."
_BY_ITS_NAME = "A word in its name or its path suggests signing in, or a credential."
# By the module of a view, or of a class that it inherits from.
_NEVER = {
    "mcp_tools.": "It is one of this package's own.",
    "django.contrib.admin.": "It is part of the admin. See register_admin().",
    # Their own authentication would be passed over.
    "rest_framework.": "It is part of an API. See register_api().",
    "ninja.": "It is part of an API. See register_ninja().",
    "django.contrib.auth.views.": _SIGNS_IN,
    **dict.fromkeys(["allauth.", "django_otp.", "two_factor.", "social_django."], _SIGNS_IN),
    **dict.fromkeys(["oauth2_provider.", "mozilla_django_oidc.", "djangosaml2."], _SIGNS_IN),
}
_ABOUT_SIGNING_IN = re.compile(
    r"""\b(?: log\ ?(?:in|out|on|off) | sign\ ?(?:in|out|up) | sso | saml | oauth | oidc | openid
            | passkeys? | webauthn | sudo | reauth\w* | impersonate | hijack
            | (?:add|pair|link)\ device | change\ email | email\ change
    )\b""",
    re.VERBOSE,
)
# A decorator that has the user prove again who they are.
_ASKS_AGAIN = re.compile(r"sudo|reauth|elevate_required")


@dataclass(frozen=True)
class Route:
    name: str  # With its namespaces. A view that has no name goes by its dotted path.
    pattern: str
    view: Any

    @classmethod
    def of(cls, namespaces: Iterable[str], name: str | None, pattern: str, view: Any) -> "Route":
        code = _code_of(view)
        own = name or f"{code.__module__}.{getattr(code, '__name__', type(code).__name__)}"
        return cls(":".join([*namespaces, own]), pattern, view)

    @classmethod
    def matched(cls, match: ResolverMatch) -> "Route":
        return cls.of(match.namespaces, match.url_name, match.route, match.func)

    @property
    def obstacle(self) -> str:
        """Why no pattern with a wildcard opens it, or ""."""
        if hasattr(self.view, "admin_site") or hasattr(self.view, "model_admin"):
            return _NEVER["django.contrib.admin."]
        if any(map(_ASKS_AGAIN.search, _decorators_of(self.view))):
            return _SIGNS_IN
        code = _code_of(self.view)
        modules = tuple(each.__module__ for each in getattr(code, "__mro__", [code]))
        return _obstacle(self.name, self.pattern, getattr(code, "__name__", ""), modules)

    @property
    def may_take_a_form(self) -> bool:
        view_class = getattr(self.view, "view_class", None)
        return view_class is None or hasattr(view_class, "post")


def _code_of(view: Any) -> Any:
    """Its class or its function, inside any decorators and partials."""
    while not (view_class := getattr(view, "view_class", None) or getattr(view, "cls", None)):
        inner = view.func if isinstance(view, partial) else getattr(view, "__wrapped__", None)
        if inner is None:
            return view
        view = inner
    return view_class


def _decorators_of(view: Any) -> Iterator[str]:
    while inner := getattr(view, "__wrapped__", None):
        yield getattr(getattr(view, "__code__", None), "co_qualname", "")
        view = inner


@cache
def _obstacle(name: str, pattern: str, code: str, modules: tuple[str, ...]) -> str:
    if "admin" in name.split(":")[:1] and ":" in name:
        return _NEVER["django.contrib.admin."]
    for prefix, reason in _NEVER.items():
        if any(f"{module}.".startswith(prefix) for module in modules):
            return reason
    for text in (name, code, *pattern.split("/")):
        if names_a_credential(text) or _ABOUT_SIGNING_IN.search(" ".join(words_of(text))):
            return _BY_ITS_NAME
    return ""


def routes() -> Iterator[Route]:
    return _routes_in(get_resolver(), [], "")


def _routes_in(resolver: URLResolver, namespaces: list[str], prefix: str) -> Iterator[Route]:
    for each in resolver.url_patterns:
        pattern = prefix + str(each.pattern).removeprefix("^")
        if isinstance(each, URLResolver):
            yield from _routes_in(each, [*namespaces, *filter(None, [each.namespace])], pattern)
        else:
            yield Route.of(namespaces, each.name, pattern, each.callback)


@dataclass(frozen=True)
class Selection:
    """One call of register_pages()."""

    include: list[str]
    bulk: Bulk

    def has(self, name: str) -> bool:
        is_included = any(fnmatchcase(name, pattern) for pattern in self.include)
        return is_included and not self.bulk.excludes(name)


selections: WeakKeyDictionary[Registry, list[Selection]] = WeakKeyDictionary()


def selection_for(registry: Registry, name: str) -> Selection | None:
    """The first that has this URL name, whose options then stand."""
    return next((each for each in selections.get(registry, ()) if each.has(name)), None)


def is_open(registry: Registry, name: str) -> bool:
    return selection_for(registry, name) is not None


def may_open(registry: Registry, route: Route) -> bool:
    if not is_open(registry, route.name):
        return False
    if (obstacle := route.obstacle) == _BY_ITS_NAME:  # Only a guess, and the owner knows better.
        return any(
            route.name in each.include and each.has(route.name) for each in selections[registry]
        )
    return not obstacle


def why_closed(pattern: str) -> str:
    """For a pattern that opens nothing."""
    for route in routes():
        if fnmatchcase(route.name, pattern) and (obstacle := route.obstacle):
            advice = " If it is about neither, name it in full." * (obstacle == _BY_ITS_NAME)
            return f"{route.name!r} is not opened. {obstacle}{advice}"
    return "No page that may be opened has such a URL name."

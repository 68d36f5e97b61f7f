"""What a site could open to agents, what of it is open, and the lines that would open the rest.

Each line is tried on a spare registry, so its own source says what it gives and leaves out. Without
that source's extra, the URLconf alone is read.
"""

import glob
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import import_module
from posixpath import commonpath
from textwrap import wrap
from typing import Any

from django.apps import apps
from django.conf import settings
from django.urls import get_resolver

from mcp_tools.adminsites import main_site, routed_sites
from mcp_tools.declarations.registry import Registry
from mcp_tools.exceptions import DeclarationError
from mcp_tools.http.routes import registries
from mcp_tools.management.base import Actions
from mcp_tools.openapi.routes import Route, is_about_the_api, is_drf, walk
from mcp_tools.pages import rules
from mcp_tools.secrets.policy import names_a_credential

WIDTH = 88
MAX_PREFIXES = 3  # With more, the site's API is taken to have no prefix.
MIN_FAMILY = 3  # So many URL names that begin with one word get a pattern.
MAX_REASONS = 2


@dataclass(frozen=True)
class Source:
    label: str
    module: str
    function: str
    extra: str = ""

    def load(self) -> Any:
        return getattr(import_module(self.module), self.function)

    @property
    def is_installed(self) -> bool:
        try:
            function = self.load()
            if self is PAGES:  # It can be imported without its extra.
                function([], registry=_spare_registry())
        except (ImportError, DeclarationError):
            return False
        return True


ADMIN = Source("Admin", "mcp_tools.modeladmin", "register_admin")
DRF = Source("DRF", "mcp_tools.drf", "register_api", "drf")
NINJA = Source("Ninja", "mcp_tools.ninja", "register_ninja", "ninja")
PAGES = Source("Pages", "mcp_tools.pages", "register_pages", "pages")


@dataclass
class Finding:
    """One admin site, API or group of pages."""

    source: Source
    where: str
    size: str
    arguments: list[str]  # As they are written in tools.py.
    imports: list[str] = field(default_factory=list)
    offered: int = 0  # How many tools, or pages, and how many of those are open.
    opened: int = 0
    notes: list[str] = field(default_factory=list)
    needs_work: bool = False  # Its line cannot work as it stands, and a note says why.

    @property
    def state(self) -> str:
        return "no" if not self.opened else "yes" if self.opened == self.offered else "partly"

    @property
    def is_ready(self) -> bool:
        """What is partly open may be so on purpose, and a second call would undo that."""
        return not (self.opened or self.needs_work)

    def attempt(self, *arguments: Any, **options: Any) -> Registry:
        spare = _spare_registry()
        self.source.load()(*arguments, registry=spare, **options)
        locations = {tool.handler.location for tool in spare.tools.values()}
        known = {t.handler.location for each in registries().values() for t in each.tools.values()}
        self.offered, self.opened = len(locations), len(locations & known)
        self.needs_work |= not locations
        reasons = Counter(spare.left_out.values()).most_common()
        self.notes += [f"{count} left out: {reason}" for reason, count in reasons[:MAX_REASONS]]
        if others := sum(count for _, count in reasons[MAX_REASONS:]):
            self.notes.append(f"{others} more left out, which 'manage.py check' then lists.")
        return spare


class ScanActions(Actions):
    def add_parsers(self, parsers: Any) -> None:
        self.add(parsers, "scan")

    def handle_scan(self, **options: Any) -> None:
        """List the site's admins, APIs and pages, and print the lines that would open them."""
        found = [*_admins(), *_drf_apis(), *_ninja_apis(), *_pages()]
        if not found:
            self.stdout.write("The URLconf has no admin, API or page to open.")
            return
        rows = [("", "Where", "Size", "Open")]
        rows += [(each.source.label, each.where, each.size, each.state) for each in found]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.stdout.write("  ".join(map(str.ljust, row, widths)).rstrip())
        if not (rest := [each for each in found if each.state != "yes"]):
            self.stdout.write("\nAll of it is open. See 'manage.py mcp list'.")
            return
        sources = dict.fromkeys(each.source for each in rest)
        if extras := ",".join(each.extra for each in sources if not each.is_installed):
            self.stdout.write(f"\nFirst install django-mcp-tools with its extras: [{extras}]")
        self.stdout.write("\nPut the lines that you want in the tools.py of an installed app:\n\n")
        self.stdout.write("\n".join(_code(rest)).strip())


def _code(found: list[Finding]) -> Iterator[str]:
    ready = [each for each in found if each.is_ready]
    ours = {f"from {each.source.module} import {each.source.function}" for each in ready}
    yield from sorted(ours.union(*(each.imports for each in ready)))
    yield ""
    for each in found:
        if each.source is PAGES and each.is_ready:
            continue
        notes = ["Partly open. For all of it, widen your call to:"] if each.opened else each.notes
        for note in notes:
            yield from wrap(note, WIDTH, initial_indent="# ", subsequent_indent="# ")
        arguments = ", ".join(each.arguments)
        call = f"{each.source.function}({f'[{arguments}]' if each.source is PAGES else arguments})"
        yield call if each.is_ready else f"# {call}"
    if groups := [each.arguments for each in ready if each.source is PAGES]:
        yield f"{PAGES.function}(["
        for patterns in groups:
            text = " ".join(f"{each},".replace(" ", r"\x20") for each in patterns)
            lines = wrap(text, WIDTH - 4, break_long_words=False, break_on_hyphens=False)
            yield from (f"    {line}" for line in lines)
        yield "])"


def _admins() -> Iterator[Finding]:
    for site in routed_sites(get_resolver()):
        finding = Finding(ADMIN, site.name, "", [])
        tools = finding.attempt(site).tools.values()
        models = {getattr(tool.handler, "model", None) for tool in tools} - {None}
        finding.size = _count(len(models), "model")
        if site != main_site():
            # tools.py is imported while apps load, when the URLconf would miss their admins.
            if home := _home_of(site, avoiding="urlpatterns"):
                module, name = home
                alias = re.sub(r"\W", "_", f"site_{site.name}")
                finding.imports = [f"from {module} import {name} as {alias}"]
                finding.arguments = [alias]
            else:
                finding.arguments, finding.needs_work = ["..."], True
                finding.notes.append(f"Make the site {site.name!r} in an admin.py, and pass it.")
        if finding.offered or finding.notes:
            yield finding


def _drf_apis() -> Iterator[Finding]:
    found = walk(get_resolver().url_patterns, Route(), is_drf)
    routes = [route for route in found if not is_about_the_api(route)]
    prefixes = {_prefix_of(route.template) for route in routes}
    prefixes = {each for each in prefixes if not names_a_credential(each)}
    for prefix in sorted(_outermost(prefixes)):
        views = {each.view.cls for each in routes if f"{each.template}/".startswith(prefix)}
        finding = Finding(DRF, f"/{prefix}", _count(len(views), "view"), [_quoted(prefix)])
        if not DRF.is_installed or finding.attempt(prefix).tools or finding.notes:
            yield finding


def _prefix_of(template: str) -> str:
    """As far as its "api" or "rest" segment, or else its first."""
    fixed = re.match(r"(?:[\w.-]+(?:/|$))*", template)
    segments = fixed[0].strip("/").split("/") if fixed and fixed[0] else []
    end = next((n for n, each in enumerate(segments, 1) if each.lower() in ("api", "rest")), 1)
    return "".join(f"{each}/" for each in segments[:end])


def _outermost(prefixes: set[str]) -> set[str]:
    outer = {p for p in prefixes if not any(p.startswith(other) for other in prefixes - {p})}
    return outer if len(outer) <= MAX_PREFIXES else {""}


def _ninja_apis() -> Iterator[Finding]:
    _ = get_resolver().url_patterns  # A site that has such an API has then imported ninja.
    if "ninja.main" not in sys.modules:
        return
    if not NINJA.is_installed:
        note = "This site's django-ninja is too old. Install the extra, and scan again."
        yield Finding(NINJA, "?", "?", ["..."], notes=[note], needs_work=True)
        return
    from mcp_tools.ninja.operations import routed_operations

    by_api = defaultdict(list)
    for operation in routed_operations():
        by_api[operation.api].append(operation)
    for api, operations in by_api.items():
        where = f"/{Route(patterns=operations[0].route.patterns[:-1]).template}"
        finding = Finding(NINJA, where, _count(len(operations), "operation"), ["..."])
        finding.attempt(api, headers=lambda context: None)
        if home := _home_of(api):
            finding.arguments = [_quoted(".".join(home))]
        else:
            finding.needs_work = True
            finding.notes.append(f"Give the API at {where} a name in a module, and pass its path.")
        if count := sum(each.needs_headers for each in operations):
            finding.notes.append(
                f"To reach {_count(count, 'operation')} of the API at {where}, pass headers=, a "
                "function of the context that gives the caller's own credential for it."
            )
            if count == len(operations) or finding.opened:
                finding.arguments.append("headers=...")
                finding.needs_work = True
        yield finding


def _pages() -> Iterator[Finding]:
    routes = [route for route in rules.routes() if not route.obstacle]
    names = {route.name for route in routes}
    for where, patterns in sorted(_groups(routes).items()):
        matched = [name for name in names if any(fnmatchcase(name, each) for each in patterns)]
        opened = [n for n in matched if any(rules.is_open(r, n) for r in registries().values())]
        size, arguments = _count(len(matched), "view"), list(map(_quoted, sorted(patterns)))
        yield Finding(PAGES, where, size, arguments, offered=len(matched), opened=len(opened))


def _groups(routes: list[rules.Route]) -> dict[str, set[str]]:
    """Patterns of URL names, by the package that has their views."""
    pages = [route for route in routes if _is_for_people(route)]
    has_names = {_package_of(route) for route in pages if not _is_unnamed(route)}
    families: dict[str, dict[str, str]] = defaultdict(dict)  # The package of each URL name.
    namespaces: dict[str, Counter[str]] = defaultdict(Counter)
    groups = defaultdict(set)
    for route in pages:
        if ":" in route.name:
            namespaces[route.name.partition(":")[0]][_package_of(route)] += 1
        elif not _is_unnamed(route):
            first_word = re.split(r"(?<=[-_.])", route.name, maxsplit=1)[0]
            families[first_word][route.name] = _package_of(route)
        elif _package_of(route) not in has_names:  # Elsewhere, those are mostly for machines.
            groups[_package_of(route)].add(f"{_module_of(route)}.*")
    for namespace, packages in namespaces.items():
        groups[packages.most_common(1)[0][0]].add(f"{glob.escape(namespace)}:*")
    for first_word, family in families.items():
        if len(family) >= MIN_FAMILY:
            shared = commonpath([each.replace(".", "/") for each in family.values()])
            groups[shared.replace("/", ".") or f"{first_word}*"].add(f"{glob.escape(first_word)}*")
        else:
            for name, package in family.items():
                groups[package].add(glob.escape(name))
    return groups


def _is_for_people(route: rules.Route) -> bool:
    is_plumbing = _module_of(route) in ("django.views.static", "django.views.i18n")
    # A pattern for an unnamed generic view would open every other use of that class.
    is_generic = _is_unnamed(route) and route.name.startswith("django.")
    return not (is_plumbing or is_generic or getattr(route.view, "csrf_exempt", False))


def _is_unnamed(route: rules.Route) -> bool:
    return route.name == _path_of(route)


def _path_of(route: rules.Route) -> str:
    """Its view's dotted path, which is the name that it goes by if it has none."""
    return rules.Route.of([], None, route.pattern, route.view).name


def _module_of(route: rules.Route) -> str:
    return _path_of(route).rpartition(".")[0]


def _package_of(route: rules.Route) -> str:
    module = _module_of(route)
    if module.startswith("django.views."):  # A generic view, which the URLconf sets up.
        module = str(settings.ROOT_URLCONF)
    app = apps.get_containing_app_config(module)
    return app.name if app else module.partition(".")[0]


def _home_of(instance: Any, avoiding: str = "") -> tuple[str, str] | None:
    """The module that made it, and its name there. Modules are listed as they finish loading."""
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if module_name != "__main__" and avoiding not in names:
            for name in (name for name, value in names.items() if value is instance):
                return module_name, name
    return None


def _spare_registry() -> Registry:
    return Registry("manage.py mcp scan")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

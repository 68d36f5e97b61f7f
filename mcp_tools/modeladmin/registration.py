"""Which tools an admin site gives. Finding that out makes no query and builds no form."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from django.contrib import admin
from django.db.models import Model
from django.urls import NoReverseMatch, get_resolver, reverse

from mcp_tools.adminsites import main_site, routed_sites
from mcp_tools.declarations.handlers import blame
from mcp_tools.declarations.permissions import Permission
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.registry import registry as default_registry
from mcp_tools.declarations.tools import Tool, ToolOptions
from mcp_tools.exceptions import DeclarationError
from mcp_tools.modeladmin.actions import ActionTool, actions_of
from mcp_tools.modeladmin.base import AdminTool
from mcp_tools.modeladmin.buttons import ListButtonTool, RowButtonTool
from mcp_tools.modeladmin.deleting import DeleteTool
from mcp_tools.modeladmin.describing import Outline
from mcp_tools.modeladmin.editing import AddTool, ChangeTool
from mcp_tools.modeladmin.lists import ListTool
from mcp_tools.modeladmin.permissions import SiteAccess
from mcp_tools.modeladmin.records import ViewTool
from mcp_tools.modeladmin.settings_pages import ChangePageTool, ViewPageTool
from mcp_tools.secrets.policy import is_credential_table, is_secret_model
from mcp_tools.sources.bulk import Bulk
from mcp_tools.stock import is_stock

_STANDARD = (ListTool, ViewTool, AddTool, ChangeTool, DeleteTool)
_CREDENTIALS = "It holds credentials."


def register_admin(
    site: admin.AdminSite | None = None,
    models: Iterable[type[Model] | str] | None = None,
    *,
    writes: bool = False,
    exclude: Iterable[str] = (),
    options: Mapping[str, Mapping[str, Any]] | None = None,
    registry: Registry = default_registry,
) -> None:
    """Declare tools that list, view, add, change and delete as the admin does, and run its actions.

    The default `site` is Django's, or the project's own if it routes only that.
    `models` takes classes or labels, such as "shop.Order". The default is all that the site has.
    """
    if isinstance(site, type | list | tuple | str):
        raise DeclarationError(
            "register_admin() takes an AdminSite. Name models with models=[...]."
        )
    bulk = Bulk(writes, exclude, options, ToolOptions.__annotations__.keys() - {"name"})
    chosen = [models] if isinstance(models, str | type) else models
    labels = None if chosen is None else [_label(model) for model in chosen]
    registry.add_source(lambda: _tools(site or main_site(), labels, bulk, registry))


def _tools(site: Any, labels: list[str] | None, bulk: Bulk, registry: Registry) -> Iterator[Tool]:
    if problem := _routing_problem(site):
        registry.left_out[f"AdminSite {site.name!r}"] = problem
        return
    admins = {_label(model): model_admin for model, model_admin in site._registry.items()}
    access, taken = SiteAccess(site), dict(registry.tools)
    # A model that an earlier site has too gets tools under this site's name.
    elsewhere = {
        tool.handler.admin.model
        for tool in taken.values()
        if isinstance(tool.handler, AdminTool) and tool.handler.admin.admin_site.name != site.name
    }
    for label in dict.fromkeys(admins if labels is None else labels):
        if reason := _reason_to_skip(admins.get(label)):
            is_excluded = bulk.excludes(f"list_{label.replace('.', '_')}")
            if not is_excluded and (labels is not None or reason != _CREDENTIALS):
                registry.left_out[f"{site.name}:{label}"] = reason
            continue
        prefix = f"{site.name}_" if admins[label].model in elsewhere else ""
        routed = _routed_pages(admins[label])
        for handler in _handlers(admins[label]):
            name = f"{handler.verb}_{prefix}{label.replace('.', '_')}"
            if bulk.excludes(name):
                continue
            rival = taken.get(name)
            if rival is not None and rival.handler.location == handler.location:
                continue  # An earlier call has declared it, and that call's options stand.
            if problem := _problem(handler, rival, routed):
                registry.left_out.setdefault(handler.location, problem)
                continue
            options = bulk.options_for(name, handler.hints, handler.verb)
            taken[name] = _tool(handler, options, access)
            yield taken[name]


def _routing_problem(site: Any) -> str | None:
    # By identity, as "admin:index" leads to any site if none has that name.
    routed = routed_sites(get_resolver())
    if routed and site not in routed:
        names = ", ".join(repr(each.name) for each in routed)
        return f"Its URLs are not in the ROOT_URLCONF. Pass register_admin() one that is: {names}."
    try:
        reverse(f"{site.name}:index")
    except NoReverseMatch:
        return "Its URLs are not in the ROOT_URLCONF."
    return None


def _tool(handler: AdminTool, options: dict[str, Any], access: SiteAccess) -> Tool:
    """A permission among the options applies as well as the admin's own."""
    with blame(handler.location):
        rules = Permission(options.pop("permission", None)).rules
    return Tool(handler=handler, permission=[*rules, access.rule_for(handler)], **options)


def _reason_to_skip(model_admin: Any) -> str | None:
    if model_admin is None:
        return "The site has no admin for it."
    model = model_admin.model
    if not issubclass(model, Model):
        has_page = not is_stock(type(model_admin), admin.ModelAdmin, "changelist_view")
        return None if has_page else "It is not a Django model, so its admin has no rows."
    if not is_secret_model(model):
        return None
    if is_credential_table(model):
        return _CREDENTIALS
    return (
        "Its primary key counts as a secret. If it is none, list it in NOT_SECRET_FIELDS. "
        f"Otherwise pass exclude=['*_{_label(model).replace('.', '_')}'], which ends this warning."
    )


def _handlers(model_admin: Any) -> Iterator[AdminTool]:
    outline = Outline(model_admin)
    if not issubclass(model_admin.model, Model):  # As django-constance registers its settings.
        yield from (ViewPageTool(outline), ChangePageTool(outline))
        return
    for kind in _STANDARD:
        yield kind(outline)
    for name, (function, description) in actions_of(model_admin).items():
        verb = f"{name}_action" if any(name == kind.verb for kind in _STANDARD) else name
        yield ActionTool(outline, verb, name, function, description)
    yield from (
        each(outline) for each in (RowButtonTool, ListButtonTool) if each.suits(model_admin)
    )


def _problem(handler: AdminTool, rival: Tool | None, routed: set[str]) -> str | None:
    """Why the tool has to be left out, if it does."""
    if rival is not None:
        return f"{rival.handler.location} has the name {rival.name!r}."
    if not handler.verb.isidentifier():
        return "Its function needs a __name__ that can be part of a tool's."
    if handler.page not in routed:
        return f"Its admin's get_urls() has no usual view named {handler.url_name!r}."
    return None


def _routed_pages(model_admin: Any) -> set[str]:
    prefix, pages = f"{model_admin.opts.app_label}_{model_admin.opts.model_name}", set()
    for page, ids in {"changelist": [], "add": [], "change": ["0"], "delete": ["0"]}.items():
        with suppress(NoReverseMatch):
            reverse(f"{model_admin.admin_site.name}:{prefix}_{page}", args=ids)
            pages.add(page)
    return pages


def _label(model: Any) -> str:
    if not isinstance(model, str) and not hasattr(model, "_meta"):
        raise DeclarationError(f"register_admin(): {model!r} is not a model or a model's label.")
    return str(model if isinstance(model, str) else model._meta.label).lower()

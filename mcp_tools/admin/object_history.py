"""What agents did to an object, on that object's History page.

Django has no hook there but `object_history_template`. Ours extends whichever template the page
would have used, so that of the site, its theme or its history package is still the page.
"""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from django.contrib.admin import AdminSite, ModelAdmin
from django.db.models import Model
from django.template import loader
from django.utils.http import urlencode

from mcp_tools import tenants
from mcp_tools.admin.base import admin_url, installed_theme, shown_time
from mcp_tools.admin.changes import briefs
from mcp_tools.changes import finding
from mcp_tools.changes.log import first_changes
from mcp_tools.changes.tables import table_of
from mcp_tools.changes.undo import Reversals
from mcp_tools.changes.values import exact
from mcp_tools.changes.visibility import Viewer
from mcp_tools.models import Change, ToolCall

TEMPLATE = "admin/mcp_tools/object_history.html"
MAX_CALLS = 50

_own_templates: "WeakKeyDictionary[ModelAdmin[Any], Any]" = WeakKeyDictionary()


def extend(site: AdminSite) -> None:
    for model, model_admin in site._registry.items():
        is_recorded = issubclass(model, Model) and table_of(model).is_recorded
        if not is_recorded or model_admin in _own_templates:
            continue
        kind: Any = type(model_admin)
        # django-polymorphic works its template out in a property, which only a subclass can hide.
        if isinstance(own := getattr(kind, "object_history_template", None), property):
            attributes = {"__module__": kind.__module__, "object_history_template": TEMPLATE}
            _own_templates[model_admin] = own
            model_admin.__class__ = type(kind)(kind.__name__, (kind,), attributes)
        else:
            _own_templates[model_admin] = model_admin.object_history_template
            model_admin.object_history_template = TEMPLATE  # type: ignore[misc]


def render(context: dict[str, Any], request: Any) -> str:
    """The whole page, from the context that its view made."""
    model_admin = _admin_of(request, context)
    opts, own = model_admin.opts, _own_templates[model_admin]
    own = (own.__get__(model_admin) if isinstance(own, property) else own) or [
        f"admin/{opts.app_label}/{opts.model_name}/object_history.html",
        f"admin/{opts.app_label}/object_history.html",
        "admin/object_history.html",
    ]
    base: Any = loader.select_template([own] if isinstance(own, str) else own)
    calls = _calls(request, model_admin.admin_site, context.get("object"))
    if not calls:
        return str(base.render(context, request))
    context = {**context, "mcp_base": base.template, "mcp_history": calls}
    return loader.render_to_string("admin/mcp_tools/object_history_calls.html", context, request)


def _admin_of(request: Any, context: dict[str, Any]) -> Any:
    """A view of the site's own may use the template too, and only Django's say whose they are."""
    named = getattr(request.resolver_match.func, "model_admin", None)
    model = context["opts"].model if "opts" in context else type(context.get("object"))
    admins = [each for each in _own_templates if each.model is model]
    if named in (admins or list(_own_templates)):  # Or it has handed the page to an heir's admin.
        return named
    here = request.resolver_match.namespace
    return next((each for each in admins if each.admin_site.name == here), admins[0])


def _calls(request: Any, site: AdminSite, row: Any) -> dict[str, Any] | None:
    is_allowed = request.user.has_perm("mcp_tools.view_toolcall") and not tenants.refusal()
    if not (is_allowed and isinstance(row, Model)):
        return None
    label, pk = row._meta.label, str(exact(row.pk))
    own = finding.changes_to(label, pk)
    found = ToolCall.objects.filter(pk__in=Change.objects.filter(own).values("call"))
    calls = list(found.order_by("-started_at", "-pk")[: MAX_CALLS + 1])
    rows, reversals = first_changes(calls, 1, own), Reversals([call.pk for call in calls])
    lines = briefs(Viewer(request), [(rows[call.pk], Counter()) for call in calls], fields=20)
    shown = [
        {
            "call": call,
            "url": admin_url(site, "mcp_tools_toolcall_change", call.pk),
            "when": shown_time(call.started_at),
            "changed": changed,
            "is_undone": reversals.is_undone(call.pk),
        }
        for call, changed in zip(calls[:MAX_CALLS], lines, strict=False)
        if changed  # Or it is of a row that had this key before, and is hidden.
    ]
    _theme, stylesheets = installed_theme()
    query = urlencode({"q": f'"{label}:{pk}"'})
    older = (
        f"{admin_url(site, 'mcp_tools_toolcall_changelist')}?{query}" if calls[MAX_CALLS:] else ""
    )
    return {"calls": shown, "older_url": older, "stylesheets": stylesheets} if shown else None

"""Showing what a call changed to one member of staff, who may not be allowed to see it all."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from django.apps import apps
from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.contrib.auth import get_permission_codename
from django.core.exceptions import FieldDoesNotExist
from django.db import router
from django.db.models import DateTimeField, ForeignKey
from django.http import HttpRequest
from django.utils.http import urlencode
from django.utils.text import capfirst

from mcp_tools.admin.base import admin_url
from mcp_tools.admin.formatting import pretty, shown_time
from mcp_tools.changes import data
from mcp_tools.changes.data import Changes, FieldChange, RowChange
from mcp_tools.models.changes import Action
from mcp_tools.secrets.masking import MASK


def present_changes(
    changes: Changes, request: HttpRequest, site: AdminSite, *, with_all_values: bool = False
) -> dict[str, Any]:
    """What changes.html takes. By default, it has values only of models the user may view."""
    labels = {row["model"] for row in changes["rows"]}
    viewable = {
        label
        for label in labels
        if with_all_values or may_view(data.find_model(label), request, site)
    }
    has_calls = request.user.has_perm("mcp_tools.view_toolcall")
    calls_url = admin_url(site, "mcp_tools_toolcall_changelist") if has_calls else ""
    return {
        "rows": [
            _row(row, site, calls_url) if row["model"] in viewable else _hidden_row(row)
            for row in changes["rows"]
        ],
        "unlisted": list(map(data.describe_unlisted, changes["unlisted"])),
    }


def may_view(model: Any, request: HttpRequest, site: AdminSite) -> bool:
    if model is None:  # It has left the code, and its permissions mean nothing any more.
        return bool(request.user.is_superuser)
    if site.is_registered(model):
        return site.get_model_admin(model).has_view_or_change_permission(request)
    codenames = (get_permission_codename(action, model._meta) for action in ("view", "change"))
    return any(request.user.has_perm(f"{model._meta.app_label}.{each}") for each in codenames)


def viewable_labels(request: HttpRequest, site: AdminSite) -> list[str]:
    return [model._meta.label for model in apps.get_models() if may_view(model, request, site)]


def _hidden_row(row: RowChange) -> dict[str, Any]:
    model = data.find_model(row["model"])
    return {
        "action": Action(row["action"]),
        "model": capfirst(data.model_name(row["model"])),
        "fields": [{"label": _label(model, field["name"])} for field in row["fields"]],
    }


def _row(row: RowChange, site: AdminSite, calls_url: str) -> dict[str, Any]:
    model = data.find_model(row["model"])
    # In another database, the same key may be another object's.
    is_usual = model is not None and row["database"] == router.db_for_write(model)
    shown = _hidden_row(row)
    shown |= {
        "is_viewable": True,
        "pk": row["pk"],
        "name": "" if row["name"] == f"{shown['model']} {row['pk']}" else row["name"],
        "database": "" if is_usual else row["database"],
        "fields": [_field(model, field, site) for field in row["fields"]],
    }
    if model and row["pk"] != MASK:
        if is_usual and row["action"] != Action.DELETED:
            shown["url"] = _object_url(model, row["pk"], site)
        reference = f"{row['model']}:{row['pk']}"
        query = urlencode({"q": f'"{reference}"' if " " in reference else reference})
        shown["calls_url"] = calls_url and f"{calls_url}?{query}"
    return shown


def _field(model: Any, change: FieldChange, site: AdminSite) -> dict[str, Any]:
    values: dict[str, Any] = {**change}
    field = _find_field(model, change["name"])
    sides: dict[str, Any] = {
        side: _value(field, values[side], site) for side in ("old", "new") if side in values
    }
    for side in ("added", "removed"):
        sides[side] = [_value(field, key, site) for key in values.get(side, ())]
    return {
        "label": _label(model, change["name"]),
        "looks_unchanged": "old" in sides and sides["old"] == sides.get("new"),
        **sides,
    }


def _value(field: Any, value: Any, site: AdminSite) -> dict[str, Any]:
    """As the object's own page would show it, where that takes no query."""
    text = value if isinstance(value, str) else pretty(value)
    shown = {"text": text, "is_null": value is None, "is_empty": value == ""}
    if field is None or value in (None, MASK):
        return shown
    if field.is_relation:
        if field.related_model and _holds_primary_keys(field):
            shown["url"] = _object_url(field.related_model, text, site)
    elif isinstance(field, DateTimeField):
        with suppress(ValueError, OverflowError):  # It may have been another kind of field then.
            shown["text"] = shown_time(datetime.fromisoformat(text))
    elif isinstance(field.choices, list):  # Choices from a function may need a query.
        label = next((label for key, label in field.flatchoices if str(key) == text), text)
        if str(label) != text:
            shown["text"] = f"{label} ({text})"
    return shown


def _holds_primary_keys(field: Any) -> bool:
    return not isinstance(field, ForeignKey) or field.target_field.primary_key


def _find_field(model: Any, name: str) -> Any:
    try:
        return model._meta.get_field(name) if model else None
    except FieldDoesNotExist:  # It has left the code since.
        return None


def _label(model: Any, name: str) -> Any:
    return capfirst(getattr(_find_field(model, name), "verbose_name", None)) or name


def _object_url(model: Any, pk: str, site: AdminSite) -> str:
    return admin_url(site, f"{model._meta.app_label}_{model._meta.model_name}_change", quote(pk))

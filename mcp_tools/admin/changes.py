"""Showing what a call changed to one member of staff, who may not be allowed to see it all."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.db import router
from django.db.models import DateTimeField, ForeignKey
from django.utils.http import urlencode
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from mcp_tools.admin.base import admin_url
from mcp_tools.admin.formatting import pretty, shown_time
from mcp_tools.changes import data
from mcp_tools.changes.data import FieldChange, RowChange, Unlisted
from mcp_tools.changes.visibility import Seen, Viewer, describe_hidden
from mcp_tools.models.changes import Action
from mcp_tools.secrets.masking import MASK

PER_PAGE = 100
PAGE_VAR = "rows"
MAX_LINKS = 100  # Of one many-to-many field.


def present_changes(
    rows: list[RowChange],
    unlisted: list[Unlisted],
    viewer: Viewer,
    site: AdminSite,
    *,
    mask: Callable[[list[RowChange]], list[RowChange]] | None = None,
    is_paged: bool = True,
) -> dict[str, Any]:
    """What changes.html takes. `mask` is for the exact rows of a call that has yet to run."""
    asked = viewer.request.GET.get(PAGE_VAR, "") if is_paged else ""
    number = max(1, int(asked[:9])) if asked.isdecimal() else 1
    start = (number - 1) * PER_PAGE
    (seen,) = viewer.see(rows, window=slice(start, start + PER_PAGE), rehearsed=bool(mask))
    has_calls = viewer.user.has_perm("mcp_tools.view_toolcall")
    calls_url = admin_url(site, "mcp_tools_toolcall_changelist") if has_calls else ""
    shown = []
    for row, is_partial in zip(mask(seen.rows) if mask else seen.rows, seen.partial, strict=True):
        # A key that was only rehearsed may be another object's by now.
        is_stored = not (mask and row["action"] == Action.CREATED)
        shown.append({**_row(row, site, calls_url, is_stored), "is_partial": is_partial})
    return {
        "rows": shown,
        "seen": seen._replace(rows=[]),
        "notes": [*filter(None, [describe_hidden(seen)]), *map(data.describe_unlisted, unlisted)],
        "page": _page(seen, number, is_paged),
    }


def _page(seen: Seen, number: int, is_paged: bool) -> dict[str, Any] | None:
    if number == 1 and seen.total <= PER_PAGE:
        return None
    numbers = range(1, (seen.total - 1) // PER_PAGE + 2) if is_paged else ()
    return {"number": number, "numbers": list(numbers), "count": len(seen.rows)}


def _row(row: RowChange, site: AdminSite, calls_url: str, is_stored: bool) -> dict[str, Any]:
    model, label = data.find_model(row["model"]), str(capfirst(data.model_name(row["model"])))
    # In another database, the same key may be another object's.
    is_usual = model is not None and row["database"] == router.db_for_write(model)
    shown = {
        "action": Action(row["action"]),
        "model": label,
        "pk": row["pk"],
        "name": "" if row["name"] == f"{label} {row['pk']}" else row["name"],
        "database": "" if is_usual else row["database"],
        "fields": [_field(row["model"], field, site) for field in row["fields"]],
    }
    if model and is_stored and row["pk"] != MASK:
        if is_usual and row["action"] != Action.DELETED:
            shown["url"] = _object_url(model, row["pk"], site)
        reference = f"{row['model']}:{row['pk']}"
        query = urlencode({"q": f'"{reference}"' if " " in reference else reference})
        shown["calls_url"] = calls_url and f"{calls_url}?{query}"
    return shown


def _field(label: str, change: FieldChange, site: AdminSite) -> dict[str, Any]:
    values: dict[str, Any] = {**change}
    field = data.find_field(label, change["name"])
    sides: dict[str, Any] = {
        side: _value(field, values[side], site) for side in ("old", "new") if side in values
    }
    for side in ("added", "removed"):
        keys = values.get(side, ())
        sides[side] = [_value(field, key, site) for key in keys[:MAX_LINKS]]
        if len(keys) > MAX_LINKS:
            sides[side].append({"text": _("and %d more") % (len(keys) - MAX_LINKS)})
    return {
        "label": str(capfirst(getattr(field, "verbose_name", "")) or change["name"]),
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
        if field.related_model and not isinstance(value, list) and _holds_primary_keys(field):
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


def _object_url(model: Any, pk: str, site: AdminSite) -> str:
    return admin_url(site, f"{model._meta.app_label}_{model._meta.model_name}_change", quote(pk))

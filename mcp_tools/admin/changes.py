"""Showing what a call changed to someone who may not see it all: in full, or in a line."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.db import router
from django.db.models import DateTimeField, ForeignKey
from django.utils.html import format_html, format_html_join
from django.utils.http import urlencode
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext as _

from mcp_tools.admin.base import admin_url, badge, pretty, shown_time
from mcp_tools.changes import data
from mcp_tools.changes.data import FieldChange, RowChange, Unlisted
from mcp_tools.changes.finding import ALL_CALLS
from mcp_tools.changes.values import shared_start
from mcp_tools.changes.visibility import Seen, Viewer, describe_hidden
from mcp_tools.models.audit import Action
from mcp_tools.secrets.masking import MASK

PER_PAGE = 100
ROWS_VAR = "rows"
MAX_LINKS = 100  # Of one many-to-many field.
BRIEF_ROWS, BRIEF_FIELDS, BRIEF_TEXT = 2, 3, 40  # How much one line of a list says.

Names = dict[tuple[Any, str], str]  # Of related objects, by model and primary key.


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
    asked = (viewer.request.POST or viewer.request.GET).get(ROWS_VAR, "") if is_paged else ""
    number = max(1, int(asked[:9])) if asked.isdecimal() else 1
    start = (number - 1) * PER_PAGE
    logs = set(data.log_labels())
    rows = sorted(rows, key=lambda row: row["model"] in logs)
    (seen,) = viewer.see(rows, window=slice(start, start + PER_PAGE), rehearsed=bool(mask))
    has_calls = viewer.user.has_perm("mcp_tools.view_toolcall")
    calls_url = admin_url(site, "mcp_tools_toolcall_changelist") if has_calls else ""
    shown, safe = [], mask(seen.rows) if mask else seen.rows
    # A row that is not there, or not yet, has the name that was recorded. Another may have its key.
    absent = Action.CREATED if mask else Action.DELETED
    names = viewer.names(_related(safe)) | {
        (data.find_model(row["model"]), row["pk"]): row["name"]
        for row in safe
        if row["action"] == absent
    }
    for row, is_partial in zip(safe, seen.partial, strict=True):
        # A key that was only rehearsed may be another object's by now.
        is_stored = not (mask and row["action"] == Action.CREATED)
        facts = {"is_partial": is_partial, "is_log": row["model"] in logs}
        shown.append(_row(row, site, calls_url, is_stored, names) | facts)
    return {
        "rows": shown,
        "all_calls": ALL_CALLS,
        "seen": seen._replace(rows=[]),
        "notes": [*filter(None, [describe_hidden(seen)]), *map(data.describe_unlisted, unlisted)],
        "page": _page(seen, number, is_paged),
    }


def briefs(
    viewer: Viewer,
    calls: list[tuple[list[RowChange], Counter[tuple[str, str]]]],
    fields: int = BRIEF_FIELDS,
) -> list[str]:
    """A few lines for each call, from its first rows and the number that it has of each kind."""
    views = viewer.see(*(rows for rows, counts in calls))
    names = viewer.names(_related([row for seen in views for row in seen.rows]))
    lines: list[str] = []
    for seen, (_rows, counts) in zip(views, calls, strict=True):
        parts = [_brief(row, names, fields) for row in seen.rows]
        if counts.total() > len(parts):
            parts.insert(0, Truncator(data.summary(counts)).chars(120))
        lines.append(format_html_join("", '<div class="mcp-brief">{}</div>', zip(parts)))
    return lines


def _brief(row: RowChange, names: Names, limit: int) -> str:
    label, action = capfirst(data.model_name(row["model"])), Action(row["action"])
    heading = f"{label} {row['pk']}"
    if row["name"] and row["name"] != heading:
        heading += f": {Truncator(row['name']).chars(BRIEF_TEXT)}"
    if action != Action.UPDATED:
        return format_html("{} <b><bdi>{}</bdi></b>", badge(action.label, f"mcp-{action}"), heading)
    fields = [_field(row["model"], each, None, names) for each in row["fields"][:limit]]
    edits = format_html_join("; ", "{}: {}", ((each["label"], _edit(each)) for each in fields))
    more = "; …" if len(row["fields"]) > limit else ""
    return format_html("<b><bdi>{}</bdi></b><br>{}{}", heading, edits, more)


def _edit(field: dict[str, Any]) -> str:
    if "old" in field and "new" in field:
        return format_html("{} → {}", *map(_short, _from_difference(field["old"], field["new"])))
    signs = ((_("added"), field["added"]), (_("removed"), field["removed"]))
    links = [(sign, _short(value)) for sign, values in signs for value in values]
    listed = format_html_join(", ", "<i>{}</i> {}", links[:BRIEF_FIELDS])
    return format_html("{}{}", listed, ", …" if links[BRIEF_FIELDS:] else "")


def _from_difference(*sides: dict[str, Any]) -> list[dict[str, Any]]:
    """Without a shared start that would fill the line, and so make the two look the same."""
    texts = [side["text"] for side in sides]
    same = shared_start(*texts)
    is_markup = any(hasattr(text, "__html__") for text in texts)
    if is_markup or same < BRIEF_TEXT * 3 // 4 or max(map(len, texts)) <= BRIEF_TEXT:
        return list(sides)
    return [{**side, "text": f"…{side['text'][same - BRIEF_TEXT // 4 :]}"} for side in sides]


def _short(value: dict[str, Any]) -> str:
    if value.get("is_null") or value.get("is_empty"):
        return format_html("<i>{}</i>", _("none") if value["is_null"] else _("empty"))
    text = value["text"]  # A time is marked up, and short.
    is_markup = hasattr(text, "__html__")
    return format_html("<bdi>{}</bdi>", text if is_markup else Truncator(text).chars(BRIEF_TEXT))


def _related(rows: list[RowChange]) -> Iterator[tuple[Any, str]]:
    for row in rows:
        for change in row["fields"] if row["model"] != data.LOG_ENTRY else ():
            if model := _target_of(data.find_field(row["model"], change["name"])):
                sides: dict[str, Any] = {**change}
                keys = [sides.get("old"), sides.get("new")]
                keys += [*sides.get("added", ())[:MAX_LINKS], *sides.get("removed", ())[:MAX_LINKS]]
                yield from ((model, str(key)) for key in keys if key not in (None, MASK))


def _page(seen: Seen, number: int, is_paged: bool) -> dict[str, Any] | None:
    if number == 1 and seen.total <= PER_PAGE:
        return None
    numbers = range(1, (seen.total - 1) // PER_PAGE + 2) if is_paged else ()
    return {"number": number, "numbers": list(numbers), "count": len(seen.rows)}


def _row(
    row: RowChange, site: AdminSite, calls_url: str, is_stored: bool, names: Names
) -> dict[str, Any]:
    model, label = data.find_model(row["model"]), str(capfirst(data.model_name(row["model"])))
    # In another database, the same key may be another object's.
    is_usual = model is not None and row["database"] == router.db_for_write(model)
    shown = {
        "action": Action(row["action"]),
        "model": label,
        "pk": row["pk"],
        "name": "" if row["name"] == f"{label} {row['pk']}" else row["name"],
        "database": "" if is_usual else row["database"],
        "fields": [_field(row["model"], field, site, names) for field in row["fields"]],
    }
    if model and is_stored and row["pk"] != MASK:
        if is_usual and row["action"] != Action.DELETED:
            shown["url"] = _object_url(model, row["pk"], site)
        reference = f"{row['model']}:{row['pk']}"
        query = urlencode({"q": f'"{reference}"' if " " in reference else reference})
        shown["calls_url"] = calls_url and f"{calls_url}?{query}"
    return shown


def _field(label: str, change: FieldChange, site: AdminSite | None, names: Names) -> dict[str, Any]:
    values: dict[str, Any] = {**change}
    field = data.find_field(label, change["name"])
    sides: dict[str, Any] = {
        side: _value(field, values[side], site, names) for side in ("old", "new") if side in values
    }
    for side in ("added", "removed"):
        keys = values.get(side, ())
        sides[side] = [_value(field, key, site, names) for key in keys[:MAX_LINKS]]
        if len(keys) > MAX_LINKS:
            sides[side].append({"text": _("and %d more") % (len(keys) - MAX_LINKS)})
    return {
        "label": str(capfirst(getattr(field, "verbose_name", "")) or change["name"]),
        "looks_unchanged": "old" in sides and sides["old"] == sides.get("new"),
        **sides,
    }


def _value(field: Any, value: Any, site: AdminSite | None, names: Names) -> dict[str, Any]:
    """As the object's own page would show it. With a `site`, a relation has a link."""
    text = value if isinstance(value, str) else pretty(value)
    shown = {"text": text, "is_null": value is None, "is_empty": value == ""}
    if field is None or value in (None, MASK):
        return shown
    if field.is_relation:
        if (model := _target_of(field)) and not isinstance(value, list):
            shown["url"] = site and _object_url(model, text, site)
            if name := names.get((model, text)):
                shown["text"] = f"{name} ({text})"
    elif isinstance(field, DateTimeField):
        with suppress(ValueError, OverflowError):  # It may have been another kind of field then.
            shown["text"] = shown_time(datetime.fromisoformat(text))
    elif isinstance(field.choices, list):  # Choices from a function may need a query.
        label = next((label for key, label in field.flatchoices if str(key) == text), text)
        if str(label) != text:
            shown["text"] = f"{label} ({text})"
    return shown


def _target_of(field: Any) -> Any:
    """The model whose primary keys it holds, if any."""
    if isinstance(field, ForeignKey) and not field.target_field.primary_key:
        return None
    return getattr(field, "related_model", None)


def _object_url(model: Any, pk: str, site: AdminSite) -> str:
    return admin_url(site, f"{model._meta.app_label}_{model._meta.model_name}_change", quote(pk))

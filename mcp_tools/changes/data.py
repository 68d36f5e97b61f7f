"""Changes as plain data, which is masked and bounded, and the same after a trip through JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypedDict

from django.apps import apps
from django.db.models import Model
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from mcp_tools.models.changes import Action


class FieldChange(TypedDict, total=False):
    name: str
    old: Any  # Not for a row that was created.
    new: Any  # Not for a row that was deleted.
    added: list[Any]  # A many-to-many field has these two instead: the other side's keys.
    removed: list[Any]


class RowChange(TypedDict):
    database: str
    model: str  # Such as "shop.Product".
    pk: str  # The parts of a composite key have commas between them.
    name: str
    keywords: str  # What else the row is known by: its former name, and its unique texts.
    action: str
    fields: list[FieldChange]


class Unlisted(TypedDict):
    """Writes that are only counted."""

    model: str  # Empty if raw SQL names no model's table.
    count: int | None  # None if the database does not say.


class Changes(TypedDict):
    rows: list[RowChange]
    unlisted: list[Unlisted]
    complete: bool  # Whether nothing is unlisted.


def as_lines(changes: Changes) -> list[str]:
    """With every value, so only for someone who may see them all. No value can start a line."""
    lines = []
    for row in changes["rows"]:
        name = f" {shown(row['name'])}" if row["name"] else ""
        lines.append(f"{Action(row['action']).label} {row['model']}:{row['pk']}{name}")
        lines += [f"  {field['name']}: {', '.join(_parts(field))}" for field in row["fields"]]
    return [printable(line) for line in (*lines, *map(describe_unlisted, changes["unlisted"]))]


def summary(counts: Counter[tuple[str, str]]) -> str:
    """One line, with no values, from the number of rows for each action and model."""
    parts = []
    # The admin logs a deletion first, and a short column would then show only that.
    for action, label in sorted(counts, key=lambda each: each[1] == "admin.LogEntry"):
        if action != Action.UNLISTED:
            count = counts[action, label]
            parts.append(f"{Action(action).label} {count:,} {model_name(label, count)}")
    if any(action == Action.UNLISTED for action, label in counts):
        parts.append(_("Changes that are not listed"))
    return "; ".join(parts)


def describe_unlisted(unlisted: Unlisted) -> str:
    count, model = unlisted["count"], unlisted["model"] or _("raw SQL")
    if count is None:
        return _("Not listed: an unknown number of rows (%s).") % model
    message = ngettext(
        "Not listed: %(count)s row (%(model)s).", "Not listed: %(count)s rows (%(model)s).", count
    )
    return message % {"count": f"{count:,}", "model": model}


def find_model(label: str) -> type[Model] | None:
    """In any case. None if it has left the code."""
    app_label, _dot, name = label.lower().partition(".")
    app = next((app for app in apps.get_app_configs() if app.label.lower() == app_label), None)
    return app.models.get(name) if app else None


def model_name(label: str, count: int = 1) -> str:
    if (model := find_model(label)) is None:
        return label
    return str(model._meta.verbose_name if count == 1 else model._meta.verbose_name_plural)


def shown(value: Any) -> str:
    """Text is in quotes, so that "", "null" and "1" differ from null and 1."""
    return json.dumps(value, ensure_ascii=False)


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _parts(field: FieldChange) -> Iterator[str]:
    if field.get("added"):
        yield _("added %s") % shown(field["added"])
    if field.get("removed"):
        yield _("removed %s") % shown(field["removed"])
    if "old" in field and "new" in field:
        yield f"{shown(field['old'])} → {shown(field['new'])}"
    elif "old" in field or "new" in field:
        yield shown(field.get("old", field.get("new")))

"""Changes as plain data, which is the same after a trip through JSON, and how they are shown."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from django.apps import apps
from django.core.exceptions import FieldDoesNotExist
from django.db.models import Model
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from mcp_tools.changes.values import Masking, Scrub
from mcp_tools.models.audit import Action
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import names_a_secret_setting
from mcp_tools.text import visible

LOG_ENTRY = "admin.LogEntry"

_LOG_APPS = ("auditlog", "easyaudit", "reversion")
_LOG_MODELS = (
    LOG_ENTRY,
    "core.ObjectChange",  # NetBox's and Nautobot's.
    "extras.ObjectChange",
    "wagtailcore.ModelLogEntry",
    "wagtailcore.PageLogEntry",
)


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


def for_display(
    changes: Changes, *, scrub: Scrub | None = None, declared_only: bool = False
) -> Changes:
    """Exact changes, masked and cut. `scrub` takes the call's secret arguments out of a text.

    `declared_only` is for whoever must judge a call: what only looks like a secret is shown.
    """
    masking = Masking(scrub, declared_only=declared_only)
    return {**changes, "rows": list(shown_rows(changes["rows"], masking))}


def shown_rows(rows: list[RowChange], masking: Masking) -> Iterator[RowChange]:
    for row in rows:
        for field, part in _key_parts(row):
            masking.learn(field, part)
        for change in row["fields"]:
            field = find_field(row["model"], change["name"])
            masking.learn(field, change.get("old"))
            masking.learn(field, change.get("new"))
            masking.learn_from_old(change.get("old"))
            if change["name"] == "value" and is_secret_setting(row):
                masking.learn_setting(change.get("old"))
                masking.learn_setting(change.get("new"))
    for row in rows:
        shown = map_values(row, masking.value, masking.pair)
        if is_secret_setting(row):
            for change in shown["fields"]:
                for side in change.keys() & {"old", "new"} if change["name"] == "value" else ():
                    change[side] = MASK  # type: ignore[literal-required]
        shown["pk"], shown["name"] = masking.name(shown["pk"]), masking.name(row["name"])
        shown["keywords"] = "\n".join(map(masking.name, row["keywords"].split("\n")))
        yield shown


def is_secret_setting(row: RowChange) -> bool:
    """Whether it is a row of a table of settings, whose key says that its `value` is secret."""
    return any(map(names_a_secret_setting, row["keywords"].split("\n")))


def map_values(
    row: RowChange,
    convert: Callable[[Any, Any], Any],
    convert_pair: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None,
) -> RowChange:
    """With convert(field, value) for each value, and a mask for each part of the key it masks.

    convert_pair(field, old, new) takes its place for a field that has both.
    """
    fields: list[Any] = []
    for change in row["fields"]:
        field, sides = find_field(row["model"], change["name"]), dict[str, Any](change)
        if convert_pair and "old" in sides and "new" in sides:
            sides["old"], sides["new"] = convert_pair(field, sides["old"], sides["new"])
        else:
            for side in sides.keys() & {"old", "new"}:
                sides[side] = convert(field, sides[side])
        for side in sides.keys() & {"added", "removed"}:
            sides[side] = [convert(field, key) for key in sides[side]]
        fields.append(sides)
    parts = (MASK if convert(field, part) == MASK else part for field, part in _key_parts(row))
    return {**row, "pk": ",".join(parts), "fields": fields}


def as_lines(changes: Changes) -> list[str]:
    """With every value, so only for someone who may see them all. No value can start a line."""
    notes = map(describe_unlisted, changes["unlisted"])
    return [*row_lines(changes["rows"]), *map(visible, notes)]


def row_lines(rows: list[RowChange]) -> list[str]:
    """As as_lines(), for rows alone."""
    lines = []
    for row in rows:
        name = f" {shown(row['name'])}" if row["name"] else ""
        lines.append(f"{Action(row['action']).label} {row['model']}:{row['pk']}{name}")
        lines += [f"  {field['name']}: {', '.join(_parts(field))}" for field in row["fields"]]
    return list(map(visible, lines))


def summary(counts: Counter[tuple[str, str]]) -> str:
    """One line, with no values, from the number of rows for each action and model."""
    parts = []
    for action, label in sorted(counts, key=lambda each: each[1] == LOG_ENTRY):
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
    others = (app for app in apps.get_app_configs() if app.label.lower() == app_label)
    app = apps.app_configs.get(app_label) or next(others, None)
    return app.models.get(name) if app else None


def find_field(label: str, name: str) -> Any:
    """None if it has left the code."""
    try:
        return model._meta.get_field(name) if (model := find_model(label)) else None
    except FieldDoesNotExist:
        return None


def is_log(model: Any) -> bool:
    """Whether its rows are only an account of what happened to others."""
    if model is None:
        return False
    is_history = hasattr(model, "instance_type") or hasattr(model, "pgh_tracked_model")
    return is_history or model._meta.app_label in _LOG_APPS or model._meta.label in _LOG_MODELS


def log_labels() -> list[str]:
    return [model._meta.label for model in apps.get_models() if is_log(model)]


def model_name(label: str, count: int = 1) -> str:
    if (model := find_model(label)) is None:
        return label
    return str(model._meta.verbose_name if count == 1 else model._meta.verbose_name_plural)


def shown(value: Any) -> str:
    """Text is in quotes, so that "", "null" and "1" differ from null and 1."""
    return json.dumps(value, ensure_ascii=False)


def _key_parts(row: RowChange) -> list[tuple[Any, str]]:
    model: Any = find_model(row["model"])
    fields = model._meta.pk_fields if model else [None]
    parts = row["pk"].split(",")
    if len(parts) == len(fields):
        return list(zip(fields, parts, strict=True))
    # A part has a comma of its own, so the whole key is as secret as any part.
    return [(next(filter(Masking().is_secret, fields), None), row["pk"])]


def _parts(field: FieldChange) -> Iterator[str]:
    if field.get("added"):
        yield _("added %s") % shown(field["added"])
    if field.get("removed"):
        yield _("removed %s") % shown(field["removed"])
    if "old" in field and "new" in field:
        yield f"{shown(field['old'])} → {shown(field['new'])}"
    elif "old" in field or "new" in field:
        yield shown(field.get("old", field.get("new")))

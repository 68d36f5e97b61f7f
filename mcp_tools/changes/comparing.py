"""Whether a call still does what someone was shown, and whether its rows are still as they were."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connections, router
from django.db.models import DateTimeField, QuerySet

from mcp_tools.changes.data import Changes, FieldChange, RowChange, find_field, find_model
from mcp_tools.changes.read_only import is_bookkeeping
from mcp_tools.changes.values import exact
from mcp_tools.declarations.handlers import Target
from mcp_tools.models.audit import Action

Identity = tuple[str, str, str, str]
Outline = dict[Identity, dict[str, dict[str, Any]]]  # Each row's fields, and each field's sides.

BATCH_SIZE = 500


def signature(changes: Changes, varying: Collection[str] = ()) -> str:
    """The same for two runs that differ only by nature. It holds values, secret ones too.

    `varying` names the fields whose new values count for nothing, as "app.Model.field".
    """
    rows = []
    for identity, fields in _outline(changes).items():
        for name, sides in fields.items():
            if f"{identity[1]}.{name}" in varying:
                sides.pop("new", None)
        rows.append(json.dumps([identity, fields], sort_keys=True))
    return json.dumps([sorted(rows), sorted(map(json.dumps, changes["unlisted"]))])


def varying_fields(first: Changes, second: Changes) -> list[str]:
    """Those that got other new values in two runs on the same rows, such as a random code."""
    one, other = _outline(first), _outline(second)
    return sorted(
        {
            f"{identity[1]}.{name}"
            for identity in one.keys() & other.keys()
            for name in one[identity].keys() & other[identity].keys()
            if one[identity][name].get("new") != other[identity][name].get("new")
        }
    )


def snapshot(targets: Iterable[Target]) -> list[RowChange]:
    """The present values of the rows that a call is aimed at, as each field's `old`."""
    rows: list[RowChange] = []
    for model, keys, names in targets:
        database, meta = router.db_for_write(model), model._meta
        every = [*meta.concrete_fields, *meta.many_to_many]
        fields = [each for each in every if names is None or each.name in names]
        fields = [each for each in fields if not (each.primary_key or _is_incidental(each))]
        for pk, values in _read(model, database, keys, fields).items():
            rows.append(
                RowChange(
                    database=database,
                    model=meta.concrete_model._meta.label,
                    pk=pk,
                    name="",
                    keywords="",
                    action=Action.UPDATED.value,
                    fields=[{"name": name, "old": value} for name, value in values.items()],
                )
            )
    return rows


def edits_since(rows: list[RowChange], *, lock: bool = False) -> list[RowChange]:
    """What has happened to the `old` values of these rows, as changes from then to now.

    With `lock`, a single row cannot change again before the transaction ends. To lock several
    might be to take them in another order than the site does.
    """
    groups: dict[tuple[str, str], list[RowChange]] = {}
    for row in rows:
        if row["action"] != Action.CREATED:
            groups.setdefault((row["database"], row["model"]), []).append(row)
    edits: list[RowChange] = []
    for (database, label), group in groups.items():
        if (model := find_model(label)) is None or database not in connections:
            continue
        names = {each["name"] for row in group for each in row["fields"] if "old" in each}
        fields = [field for name in names if (field := find_field(label, name))]
        fields = [field for field in fields if not _is_incidental(field)]
        keys = [key for row in group if (key := _key(model, row["pk"])) is not None]
        present = _read(model, database, keys, fields, lock=lock and len(keys) == 1)
        for row in group:
            if (values := present.get(row["pk"])) is None:
                edits.append({**row, "action": Action.DELETED.value, "fields": []})
            elif edited := list(_edited(row["fields"], values)):
                edits.append({**row, "action": Action.UPDATED.value, "fields": edited})
    return edits


def _edited(fields: list[FieldChange], present: dict[str, Any]) -> Iterator[FieldChange]:
    for field in fields:
        name = field["name"]
        if "old" in field and name in present and _text(field["old"]) != _text(present[name]):
            yield {"name": name, "old": field["old"], "new": present[name]}


def _read(
    model: Any, database: str, keys: Collection[Any], fields: list[Any], *, lock: bool = False
) -> dict[str, dict[str, Any]]:
    """By each row's key as text. No manager has a say, as one may hide rows."""
    every: Any = QuerySet(model, using=database).order_by()
    rows = every.select_for_update() if lock and connections[database].in_atomic_block else every
    columns = [field for field in fields if not field.many_to_many]
    found: dict[str, dict[str, Any]] = {}
    listed = list(keys)
    for start in range(0, len(listed), BATCH_SIZE):
        batch = listed[start : start + BATCH_SIZE]
        names = [field.attname for field in columns]
        for pk, *values in rows.filter(pk__in=batch).values_list("pk", *names):
            found[_key_text(pk)] = {
                **{field.name: exact(value) for field, value in zip(columns, values, strict=True)},
                **{field.name: [] for field in fields if field.many_to_many},
            }
        for field in (field for field in fields if field.many_to_many):
            path = f"{field.name}__pk"
            for pk, other in every.filter(pk__in=batch).order_by(path).values_list("pk", path):
                if other is not None and _key_text(pk) in found:
                    found[_key_text(pk)][field.name].append(exact(other))
    return found


def _outline(changes: Changes) -> Outline:
    """With each generated key replaced by its row's place among the new ones."""
    generated = _generated_keys(changes)
    outline: Outline = {}
    for row in changes["rows"]:
        model, fields = find_model(row["model"]), {}
        for change in row["fields"]:
            field = find_field(row["model"], change["name"])
            if field is not None and _is_incidental(field):
                continue
            sides: dict[str, Any] = {side: v for side, v in change.items() if side != "name"}
            if "new" in sides:
                sides["new"] = _new_value(field, sides["new"], generated)
            for side in sides.keys() & {"added", "removed"}:
                sides[side] = sorted(_text(_new_value(field, v, generated)) for v in sides[side])
            fields[change["name"]] = sides
        if fields or row["action"] != Action.UPDATED:
            pk = generated.get(row["pk"], {}).get(model, row["pk"])
            outline[row["database"], row["model"], row["action"], pk] = fields
    return outline


def _generated_keys(changes: Changes) -> dict[str, dict[Any, str]]:
    """For each key as text, the models that have a new row under it, with that row's place."""
    generated: dict[str, dict[Any, str]] = {}
    counts = Counter[str]()
    for row in changes["rows"]:
        if row["action"] == Action.CREATED and (model := find_model(row["model"])):
            counts[row["model"]] += 1
            for kind in (model, *model._meta.get_parent_list()):
                generated.setdefault(row["pk"], {})[kind] = f"new {counts[row['model']]}"
    return generated


def _new_value(field: Any, value: Any, generated: dict[str, dict[Any, str]]) -> Any:
    if field is None or value is None:
        return value
    if places := generated.get(str(value)):
        if field.is_relation:
            return places.get(field.related_model._meta.concrete_model, value)
        if field.primary_key:
            is_generated = field.db_returning or field.has_default()
            return "new" if is_generated else value
        if field.name.endswith(("id", "pk")):  # As a log's or a generic relation's is.
            return "new"
    return "now" if isinstance(field, DateTimeField) and _has_seconds(value) else value


def _has_seconds(value: Any) -> bool:
    """A time that someone chose has none, and one from the clock nearly always has."""
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        return False
    return bool(moment.second or moment.microsecond)


def _is_incidental(field: Any) -> bool:
    """Whether it changes along with any edit, or with none."""
    return bool(getattr(field, "auto_now", False)) or is_bookkeeping(field.model, field)


def _key(model: Any, text: str) -> Any:
    fields = model._meta.pk_fields
    try:
        parts = zip(fields, text.split(",", len(fields) - 1), strict=True)
        key = tuple(field.to_python(part) for field, part in parts)
    except (ValidationError, ValueError):
        return None
    return key if len(key) > 1 else key[0]


def _key_text(key: Any) -> str:
    return ",".join(str(exact(part)) for part in (key if isinstance(key, tuple) else [key]))


def _text(value: Any) -> str:
    """Unlike ==, this tells true from 1."""
    return json.dumps(value, sort_keys=True)

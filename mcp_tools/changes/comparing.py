"""The rows that a waiting call concerns: their values when it was asked, and the edits since."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from inspect import getattr_static
from typing import Any

from django.core.exceptions import ValidationError
from django.db import connections, router
from django.db.models import QuerySet

from mcp_tools.changes.data import FieldChange, RowChange, find_field, find_model
from mcp_tools.changes.read_only import counts_views, is_bookkeeping
from mcp_tools.changes.values import exact
from mcp_tools.declarations.handlers import Target
from mcp_tools.models.audit import Action

BATCH_SIZE = 500
DOOMED = "doomed"  # In place of its keywords, which a snapshot has no use for: the call deletes it.


def snapshot(targets: Iterable[Target], *, lock: bool = False) -> list[RowChange]:
    """The present values of the rows that a call is aimed at, as each field's `old`.

    Those that a deletion would take with it come last, and only they are marked as deleted.
    """
    aimed: list[RowChange] = []
    dependants: list[RowChange] = []
    targets = list(targets)
    counts = Counter(target.model for target in targets for _key in target.keys)
    for model, keys, names, deletes in targets:
        database = router.db_for_write(model)
        rows = _rows(model, database, keys, names, Action.UPDATED, lock=lock and counts[model] == 1)
        aimed += [{**row, "keywords": DOOMED} for row in rows] if deletes else rows
        for other, doomed in _dependants(model, database, keys) if deletes else ():
            dependants += _rows(other, database, doomed, None, Action.DELETED)
    return aimed + dependants


def is_unchanged(then: list[RowChange], now: list[RowChange]) -> bool:
    return sorted(map(_text, then)) == sorted(map(_text, now))


def links_before(rows: list[RowChange]) -> list[RowChange]:
    """The members that each relation to many had, asked once these changes have been made."""
    groups: dict[tuple[str, str, str], dict[str, FieldChange]] = {}
    for row in (row for row in rows if row["action"] == Action.UPDATED):
        for change in (each for each in row["fields"] if "added" in each):
            groups.setdefault((row["database"], row["model"], change["name"]), {})[row["pk"]] = (
                change
            )
    links = []
    for (database, label, name), changes in groups.items():
        model = find_model(label)
        keys = [key for pk in changes if (key := _key(model, pk)) is not None]
        for row in _rows(model, database, keys, [name], Action.UPDATED):
            for field in row["fields"]:
                change = changes[row["pk"]]
                members = {*field["old"]} - {*change["added"]} | {*change["removed"]}
                field["old"] = sorted(members, key=_in_order)
            links.append(row)
    return links


def is_incidental(field: Any) -> bool:
    """Whether it changes along with any edit, or with none."""
    is_stamp = bool(getattr(field, "auto_now", False))
    return is_stamp or counts_views(field) or is_bookkeeping(field.model, field)


def edits_since(rows: list[RowChange]) -> list[RowChange]:
    """What has happened to the `old` values of these rows, as changes from then to now."""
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
        fields = [field for field in fields if not is_incidental(field)]
        keys = [key for row in group if (key := _key(model, row["pk"])) is not None]
        present = _read(model, database, keys, fields)
        for row in group:
            if (values := present.get(row["pk"])) is None:
                edits.append({**row, "action": Action.DELETED.value, "fields": []})
            elif edited := list(_edited(row["fields"], values)):
                edits.append({**row, "action": Action.UPDATED.value, "fields": edited})
    return edits


def new_dependants(rows: list[RowChange]) -> list[RowChange]:
    """Those that a deletion would now take with it, and that its snapshot does not have."""
    known = {(row["model"], row["pk"]) for row in rows}
    groups: dict[Any, list[Any]] = {}
    for row in rows:
        if row["keywords"] == DOOMED and (model := find_model(row["model"])):
            groups.setdefault(model, []).append(_key(model, row["pk"]))
    now = snapshot(Target(model, keys, deletes=True) for model, keys in groups.items())
    return [
        {**row, "action": Action.CREATED.value, "fields": list(map(_as_new, row["fields"]))}
        for row in now
        if (row["model"], row["pk"]) not in known
    ]


def _as_new(field: FieldChange) -> FieldChange:
    return {"name": field["name"], "new": field["old"]}


def _rows(
    model: Any,
    database: str,
    keys: Collection[Any],
    names: Collection[str] | None,
    action: Action,
    *,
    lock: bool = False,
) -> list[RowChange]:
    fields = [
        each for each in _fields(model, names) if not (each.primary_key or is_incidental(each))
    ]
    return [
        RowChange(
            database=database,
            model=model._meta.concrete_model._meta.label,
            pk=pk,
            name="",
            keywords="",
            action=action.value,
            fields=[{"name": name, "old": value} for name, value in values.items()],
        )
        for pk, values in sorted(_read(model, database, keys, fields, lock=lock).items())
    ]


def _fields(model: Any, names: Collection[str] | None) -> list[Any]:
    """The named ones, and the columns that may be part of them, as a price's currency is."""
    meta = model._meta
    if names is None:
        return [*meta.concrete_fields, *meta.many_to_many]
    # Only a field with a descriptor of its own can set another column when it is assigned to.
    kinds = {name: type(getattr_static(model, name, None)) for name in names}
    wide = [name for name, kind in kinds.items() if not kind.__module__.startswith("django.")]

    def is_part(column: Any) -> bool:
        return any(name in column.name or not column.editable for name in wide)

    to_many = [each for each in (*meta.many_to_many, *meta.private_fields) if _is_to_many(each)]
    columns = [each for each in meta.concrete_fields if each.name in names or is_part(each)]
    return [*columns, *(each for each in to_many if each.name in names)]


def _dependants(
    model: Any, database: str, keys: Collection[Any]
) -> Iterator[tuple[Any, list[Any]]]:
    """As the admin finds them for its own confirmation page, but for links and bookkeeping."""
    from django.contrib.admin.utils import NestedObjects

    collector, listed = NestedObjects(using=database), list(keys)
    rows: Any = QuerySet(model, using=database)
    for start in range(0, len(listed), BATCH_SIZE):
        collector.collect(list(rows.filter(pk__in=listed[start : start + BATCH_SIZE])))
    own = (model._meta.concrete_model, *model._meta.get_parent_list())
    aimed = set(map(str, listed))
    doomed: dict[Any, Any] = collector.model_objs
    for other, found in sorted(doomed.items(), key=lambda pair: pair[0]._meta.label):
        if not (other._meta.auto_created or is_bookkeeping(other)):
            is_own = other._meta.concrete_model in own
            yield other, [row.pk for row in found if not (is_own and str(row.pk) in aimed)]


def _is_to_many(field: Any) -> bool:
    return bool(field.many_to_many or field.one_to_many)


def _in_order(key: Any) -> tuple[int, str]:
    return len(str(key)), str(key)


def _edited(fields: list[FieldChange], present: dict[str, Any]) -> Iterator[FieldChange]:
    for field in fields:
        name = field["name"]
        if "old" in field and name in present and _text(field["old"]) != _text(present[name]):
            yield {"name": name, "old": field["old"], "new": present[name]}


def _read(
    model: Any, database: str, keys: Collection[Any], fields: list[Any], *, lock: bool = False
) -> dict[str, dict[str, Any]]:
    """By each row's key as text. No manager has a say, as one may hide rows.

    With `lock`, a row cannot change again before the transaction ends. That is only for one row:
    to lock several might be to take them in another order than the site does.
    """
    every: Any = QuerySet(model, using=database).order_by()
    rows = every.select_for_update() if lock and connections[database].in_atomic_block else every
    columns = [field for field in fields if not _is_to_many(field)]
    found: dict[str, dict[str, Any]] = {}
    listed = list(keys)
    for start in range(0, len(listed), BATCH_SIZE):
        batch = listed[start : start + BATCH_SIZE]
        names = [field.attname for field in columns]
        for pk, *values in rows.filter(pk__in=batch).values_list("pk", *names):
            found[_key_text(pk)] = {
                **{field.name: exact(value) for field, value in zip(columns, values, strict=True)},
                **{field.name: [] for field in fields if _is_to_many(field)},
            }
        for field in filter(_is_to_many, fields):
            path = f"{field.name}__pk"
            pairs = every.filter(pk__in=batch).values_list("pk", path)
            for pk, other in sorted(pairs, key=lambda pair: _in_order(pair[1])):
                if other is not None and _key_text(pk) in found:
                    found[_key_text(pk)][field.name].append(exact(other))
    return found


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
